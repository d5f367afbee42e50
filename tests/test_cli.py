import shlex
from pathlib import Path

import pytest
import yaml

from lightning_fairmeta import PDFM
from lightning_fairmeta.cli import main
from tests.helpers import datamodule, sites, trainer

CONFIGS = sorted((Path(__file__).parents[1] / "configs").glob("*.yaml"))
DATA = "--data.table sites.csv --data.task site --data.target outcome --data.positive yes --data.sensitive sex"


def fairmeta(command):
    main(shlex.split(command))


@pytest.fixture(autouse=True)
def table(isolated):
    sites().to_csv("sites.csv", index=False)


def test_fit_prints_the_command_that_tests_its_checkpoint(capsys):
    fairmeta(
        f"fit {DATA} --model PDFM --model.inner_lr 0.3 --model.hidden [5] --data.test_tasks 2 --trainer.max_steps 3"
    )
    command = next(line for line in capsys.readouterr().out.splitlines() if "fairmeta test" in line).split()
    model = PDFM.load_from_checkpoint(command[-1])
    data = datamodule(shots=10)
    (tested,), (validated,) = trainer().test(model, data, verbose=False), trainer().validate(model, data, verbose=False)

    main(command[1:])
    assert str(tested["test/loss"])[:7] in capsys.readouterr().out
    fairmeta(f"validate {DATA} --data.test_tasks 2 --ckpt_path {command[-1]}")
    assert str(validated["val/loss"])[:7] in capsys.readouterr().out


def test_fit_never_overwrites_a_config():
    Path("config.yaml").write_text("mine")
    fairmeta(f"fit {DATA} --trainer.max_steps 1 --trainer.logger false")
    assert Path("config.yaml").read_text() == "mine"
    assert yaml.safe_load(Path("config-1.yaml").read_text())["data"]["task"] == "site"


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_config_is_accepted(config, capsys):
    with pytest.raises(SystemExit) as stopped:
        fairmeta(f"fit --data.table adult --config {config} --print_config")
    assert stopped.value.code == 0
    printed, given = yaml.safe_load(capsys.readouterr().out), yaml.safe_load(config.read_text())
    for section in given.keys() & {"data", "trainer"}:
        assert given[section].keys() <= printed[section].keys()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"fit {DATA} --data.target outcom", "Did you mean 'outcome'?"),
        (f"fit {DATA} --data.shots 0", "shots must be"),
        (f"fit {DATA} --data.shotz 3", "shotz"),
        (f"fit {DATA} --trainer.accelerator abacus", "abacus"),
        (f"fit {DATA} --trainer.gradient_clip_val 1", "max_grad_norm"),
        (f"test {DATA}", "Give --ckpt_path"),
        (f"test {DATA} --ckpt_path sites.csv", "is no checkpoint"),
        ("fit", "data.table"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(command, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        fairmeta(command)
    printed = capsys.readouterr().err
    assert stopped.value.code == 2
    assert message in printed
    assert printed.count("fairmeta: error") == 1
