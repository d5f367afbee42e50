"""A kill or a full disk in the middle of a write, in a real process, through the limit on a file's size."""

import multiprocessing
import os
import resource
import shlex
import signal
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_fairmeta import PDFM, DecisionPDFM, compare, load
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.cli import main
from tests.helpers import assert_same_state, datamodule, sites, trainer

FIT = (
    "fit --data.table sites.csv --data.task site --data.target outcome --data.sensitive sex "
    "--data.steps_per_epoch 5 --trainer.enable_progress_bar false --trainer.accelerator cpu"
)


@pytest.fixture(params=["kill", "full disk"])
def fault(request):
    """Runs a function in a child that cannot write past some byte of any file, and checks that it did not end well."""

    def child(action, size):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if request.param == "kill" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        try:
            action()
        except OSError as error:
            os._exit(2 if "nothing was written to" in str(error) else 1)

    def run(action, size):
        process = multiprocessing.get_context("fork").Process(target=child, args=(action, size))
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGXFSZ if request.param == "kill" else 2)
        assert bool(list(Path().rglob("*.partial"))) == (request.param == "kill")

    return run


def test_a_checkpoint_stays_whole_and_never_passes_through_the_temporary_folder(fault, monkeypatch):
    model, run = PDFM(), trainer()
    run.fit(model, datamodule())
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    run.save_checkpoint("last.ckpt")
    fault(lambda: run.save_checkpoint("last.ckpt"), Path("last.ckpt").stat().st_size // 2)
    assert_same_state(PDFM.load_from_checkpoint("last.ckpt"), model)


@pytest.mark.slow
def test_the_next_run_goes_on_from_the_last_whole_checkpoint(fault):
    sites().to_csv("sites.csv", index=False)
    main(
        shlex.split(
            f"{FIT} --model PDFM --trainer.max_steps 15 --trainer.default_root_dir ../{Path.cwd().name}-unbroken"
        )
    )
    main(shlex.split(f"{FIT} --model PDFM --trainer.max_steps 5"))
    resume = shlex.split(f"{FIT} --model PDFM --trainer.max_steps 15 --ckpt_path last")
    fault(lambda: main(resume), 20_000)
    main(resume)
    (resumed,), (unbroken,) = (list(root.rglob("*step=15.ckpt")) for root in (Path(), Path(f"{Path.cwd()}-unbroken")))
    assert_same_state(*map(PDFM.load_from_checkpoint, (resumed, unbroken)))


@pytest.mark.parametrize(
    "place",
    [
        "",
        "--trainer.logger CSVLogger --trainer.logger.save_dir logs",
        "--trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath .kept",
    ],
)
@pytest.mark.slow
def test_last_is_of_the_same_command_and_not_of_a_later_one(place, capsys):
    def fit(flags):
        main(shlex.split(f"{FIT} {place} {flags} --ckpt_path last"))
        return capsys.readouterr().out

    sites().to_csv("sites.csv", index=False)
    assert "starts anew" in fit("--model FairMAML --trainer.max_steps 5")
    assert "starts anew" in fit("--model PDFM --trainer.max_steps 2")
    assert "starts anew" in fit("--model FairMAML --trainer.max_steps 3 --data.shots 5")
    assert "step=5.ckpt." in fit("--model FairMAML --trainer.max_steps 10")
    assert "step=10.ckpt." in fit("--model FairMAML --trainer.max_steps 15")


def test_a_replaced_file_keeps_its_permissions():
    Path("private.csv").touch(mode=0o600)
    with atomic_write(Path("private.csv")) as file:
        file.write(b"new")
    assert Path("private.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("cut", ["weights", "description"])
def test_a_saved_model_stays_whole(fault, cut):
    table = sites().assign(**{f"a long name for column {number}": 1 for number in range(40)})
    model = DecisionPDFM(hidden=[200])
    trainer().fit(model, datamodule(table))
    table = table[:90]
    earlier, later = model.adapt(table[:20]), model.adapt(table[20:40])
    earlier.save("site")
    description, weights = (path.stat().st_size for path in sorted(Path("site").iterdir()))
    assert description < weights
    fault(lambda: later.save("site"), description // 2 if cut == "description" else (weights + description) // 2)
    assert load("site").predict_proba(table).equals(earlier.predict_proba(table))
    later.save("site")
    assert load("site").predict_proba(table).equals(later.predict_proba(table))
    assert len(list(Path("site").glob("*.safetensors"))) == 1


def test_predictions_stay_whole(fault):
    model = PDFM()
    trainer().fit(model, datamodule())
    model.adapt(sites()[:20].drop(columns="site")).save("site")
    sites().drop(columns="site").to_csv("sites.csv", index=False)
    Path("out.csv").write_text("prediction,score\n")
    fault(lambda: main(shlex.split("predict site sites.csv --out out.csv")), 5000)
    assert Path("out.csv").read_text() == "prediction,score\n"


@pytest.mark.slow
def test_a_comparison_goes_on_from_its_finished_runs(fault):
    def run():
        torch.manual_seed(0)
        return compare(datamodule(draws=1), "MaskedMAML", folds_run=1, steps=2, workers=1, out="out")

    expected, page = run(), Path("out/report.html").read_bytes()
    min(Path("out/runs").iterdir()).unlink()
    fault(run, len(page) // 2)
    assert Path("out/report.html").read_bytes() == page
    assert len(list(Path("out/runs").glob("*.json"))) == 9
    pd.testing.assert_frame_equal(run(), expected)


def test_what_a_killed_writer_left_is_removed_once_it_is_old():
    old, young = Path(".out[1].csv.0123abcd.partial"), Path(".out[1].csv.4567abcd.partial")
    old.touch(), young.touch()
    os.utime(old, (0, 0))
    with atomic_write(Path("out[1].csv")) as file:
        file.write(b"new")
    assert sorted(Path().iterdir()) == [young, Path("out[1].csv")]
