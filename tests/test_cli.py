import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from lightning_fairmeta import PDFM, DecisionPDFM, audit, load
from lightning_fairmeta.cli import main
from lightning_fairmeta.tables.dialect import Dialect
from tests.helpers import datamodule, sites, trainer

ROOT = Path(__file__).parents[1]
CONFIGS = [
    *(pytest.param(path, id=path.stem) for path in sorted(ROOT.glob("configs/*.yaml")) if path.stem != "sweep"),
    *(pytest.param(path, id=path.stem, marks=pytest.mark.slow) for path in sorted(ROOT.glob("configs/methods/*"))),
]
DATA = "--data.table sites.csv --data.task site --data.target outcome --data.positive yes --data.sensitive sex"
NEW = sites().assign(site="new")


def fairmeta(command):
    main(shlex.split(command))


def printed_config(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        fairmeta(f"{command} --print_config")
    return yaml.safe_load(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def table(isolated):
    sites().to_csv("sites.csv", index=False)
    NEW.to_csv("new.csv", index=False)


@pytest.mark.slow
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


@pytest.mark.parametrize("choice", ["--model PDFM", f"--config {ROOT}/configs/paper.yaml"])
def test_another_class_gets_its_own_defaults(choice, capsys):
    settings = printed_config(f"fit {DATA} {choice}", capsys)["model"]["init_args"]
    assert (settings["inner_steps"], settings["inner_lr"]) == (10, 0.01)


@pytest.mark.slow
def test_the_commands_that_fit_prints_run_from_a_folder_with_spaces(capsys):
    fairmeta(f"fit {DATA} --trainer.max_steps 1 --trainer.default_root_dir 'my run'")
    tests, adapts = re.findall("fairmeta (.*)", capsys.readouterr().out)
    fairmeta(tests)
    shutil.copy("new.csv", "more.csv")
    fairmeta(adapts.replace("ROWS", "new.csv", 1).replace("ROWS", "more.csv").replace("DIR", "'my site'"))
    for command in re.findall("fairmeta (.*)", capsys.readouterr().out):
        fairmeta(command.replace("ROWS", "new.csv"))
    assert "parity gap of at most" in capsys.readouterr().out
    assert len(pd.read_csv("predictions.csv")) == len(sites())


@pytest.mark.parametrize("by_config", [False, True])
def test_a_name_keeps_its_spelling_in_a_list_and_in_a_config(by_config, capsys):
    asked, lookalikes = ["010", "NO", "1.10", "1_2", "12:30", "1e3", "41"], ["8", "False", "1.1", "12", "750", "1000"]
    table = sites((40,) * 13).replace({"site": {f"site-{place}": own for place, own in enumerate(asked + lookalikes)}})
    table.assign(**{"No": 1, "2020": 2, "8": 3, "010": 4}).to_csv("sites.csv", index=False, sep="~")
    settings = {"test_tasks": f"[{', '.join(asked)}]", "drop": "[No, 2020, 010]", "separator": "~"}
    Path("data.yaml").write_text("data:\n" + "".join(f"  {name}: {value}\n" for name, value in settings.items()))
    flags = " ".join(f"--data.{name} '{value}'" for name, value in settings.items())
    fairmeta(f"inspect {DATA} {'--config data.yaml' if by_config else flags} --json")
    found = json.loads(capsys.readouterr().out)
    assert {task["task"] for task in found["tasks"] if task["split"] == "test"} == set(asked)
    assert [column["name"] for column in found["columns"] if column["role"] == "dropped"] == ["No", "2020", "010"]


def test_inspect_and_compare_take_the_config_of_a_fit(capsys):
    settings = printed_config(f"fit {DATA} --data.test_tasks site-3 --model.hidden [4,4] --model.meta_lr 1e-2", capsys)
    assert settings["model"]["init_args"]["hidden"] == [4, 4]
    config = Path("config.yaml")
    config.write_text(yaml.safe_dump(settings))
    fairmeta(f"inspect --config {config} --json")
    assert [own["task"] for own in json.loads(capsys.readouterr().out)["tasks"] if own["split"] == "test"] == ["site-3"]
    with pytest.raises(SystemExit, match="2"):
        fairmeta(f"compare --config {config} --out comparison --folds 9")
    assert "on 9 folds" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "added"), [("", []), (", max_gap: 0.1", ["DecisionPDFM (config)"])])
def test_compare_uses_the_criterion_and_the_settings_of_a_configs_model(settings, added):
    Path("config.yaml").write_text(f"model: {{init_args: {{criterion: equal_opportunity{settings}}}}}")
    short = "--methods MaskedMAML --steps 2 --folds 8 --folds_run 1 --data.draws 1 --workers 1"
    fairmeta(f"compare {DATA} --config config.yaml --out comparison {short}")
    results = pd.read_csv("comparison/results.csv")
    assert set(results["criterion"]) == {"equal_opportunity"}
    assert results["method"].tolist()[: len(added) + 2] == ["MaskedMAML", *added, "constant"]
    assert not results["failed"].any()


@pytest.mark.parametrize(
    ("method", "stamp"),
    [
        ("MAML", "01509cfc99ad5423"),
        pytest.param("Pretrain", "066da774d3cacb91", marks=pytest.mark.slow),
        pytest.param("LAFTR", "916da389f2f21550", marks=pytest.mark.slow),
    ],
)
def test_last_finds_the_checkpoint_that_version_0_3_marked_for_the_same_command(method, stamp, capsys):
    fairmeta(f"fit {DATA} --model {method} --trainer.limit_val_batches 0 --trainer.max_steps 1")
    (path,) = Path("lightning_logs").rglob("*.ckpt")
    stored = torch.load(path, weights_only=True)
    stored["fairmeta_command"]["settings"] = stamp
    torch.save(stored, path)
    config = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    config["model"]["init_args"] |= {} if method == "LAFTR" else {"tolerance": 0.05}
    Path("stored.yaml").write_text(yaml.safe_dump(config))
    fairmeta("fit --config stored.yaml --ckpt_path last --trainer.max_steps 2")
    assert str(path) in capsys.readouterr().out


def test_fit_never_overwrites_a_config():
    Path("config.yaml").write_text("mine")
    fairmeta(f"fit {DATA} --model MAML --trainer.max_steps 1 --trainer.logger false --trainer.limit_val_batches 0")
    assert Path("config.yaml").read_text() == "mine"
    assert yaml.safe_load(Path("config-1.yaml").read_text())["data"]["task"] == "site"


@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_is_accepted(config, capsys):
    printed = printed_config(f"fit --data.table adult --config {config}", capsys)
    given = yaml.safe_load(config.read_text())
    for section in given.keys() & {"data", "trainer"}:
        assert given[section].keys() <= printed[section].keys()


@pytest.mark.parametrize("config", sorted((ROOT / "configs" / "compare").iterdir()), ids=lambda path: path.stem)
def test_every_comparisons_config_is_accepted(config, capsys):
    assert printed_config(f"compare --data.table adult --config {config}", capsys)["shots"] == [5, 10, 15, 20]


def test_the_sweeps_command_is_accepted(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    sweep = yaml.safe_load(Path("configs/sweep.yaml").read_text())
    chosen = {name: own["values"][-1] for name, own in sweep["parameters"].items()}
    with pytest.raises(SystemExit, match="0"):
        main([*sweep["command"][1:-1], *(f"--{name}={value}" for name, value in chosen.items()), "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    assert chosen == {name: printed[name.removeprefix("model.")] for name in chosen}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"fit {DATA} --data.target outcom", "Did you mean 'outcome'?"),
        (f"fit {DATA} --data.shots 0", "shots must be"),
        (f"fit {DATA} --data.shotz 3", "shotz"),
        (f"fit {DATA} --trainer.accelerator abacus", "abacus"),
        (f"fit {DATA} --trainer.gradient_clip_val 1", "In the shell: --model.max_grad_norm."),
        (f"test {DATA}", "Give --ckpt_path"),
        (f"test {DATA} --ckpt_path sites.csv", "is no checkpoint"),
        (f"fit {DATA} --trainer.val_check_interval 500", "val_check_interval"),
        (f"fit {DATA} --seed_everything -1", "-1"),
        ("fit", "Give --data.table a file"),
        ("inspect sites.csv", "--data.table sites.csv"),
        ("inspect --data.table sites.csv --data.task site", "In the shell: --data.target, --data.sensitive."),
        (f"inspect {DATA} --data.drop [Smoker?,id]", "with quotes round a name that has punctuation"),
        ("predict site sites.csv", "out"),
        ("predict site sites.csv --out out.csv --keep [?,id]", "--keep"),
        ("audit sites.csv --decision outcome --sensitive sex --max_gap wide", "max_gap"),
        ("audit sites.csv --decision outcome --sensitive sex --day_first perhaps", "day_first"),
        (f"correct {DATA} --score_column skill --model.max_gap 0.1 --out fair", "option of fairmeta fit"),
        ("learn", "learn"),
        ("adapt . sites.csv --out site", "holds no checkpoint"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(command, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        fairmeta(command)
    printed = capsys.readouterr().err
    assert stopped.value.code == 2
    assert message in printed
    assert printed.count("fairmeta: error") == 1


@pytest.mark.slow
def test_a_default_run_says_only_what_to_do_next():
    script = [sys.executable, "-m", "lightning_fairmeta", "fit", *DATA.split(), "--trainer.max_steps=2"]
    done = subprocess.run([*script, "--trainer.accelerator=cpu"], capture_output=True, text=True, check=True)
    assert done.stderr == "" or torch.cuda.is_available()
    assert "Score it on unseen tasks" in done.stdout
    assert "/-2" not in done.stdout


@pytest.mark.slow
def test_help_imports_none_of_the_large_libraries():
    script = [sys.executable, "-X", "importtime", "-m", "lightning_fairmeta", "--help"]
    done = subprocess.run(script, capture_output=True, text=True, check=True)
    assert "inspect" in done.stdout
    assert "lightning_fairmeta.cli" in done.stderr
    assert not re.search("torch|pandas|numpy", done.stderr)


@pytest.mark.slow
def test_the_audit_of_a_table_imports_nothing_that_learns_or_plots():
    script = [sys.executable, "-X", "importtime", "-m", "lightning_fairmeta", "audit", "sites.csv"]
    flags = ["--decision=outcome", "--sensitive=sex", "--task=site"]
    done = subprocess.run([*script, *flags], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pandas" in imported
    assert imported.isdisjoint({"torch", "pytorch_lightning", "lightning", "sklearn", "matplotlib"})


@pytest.fixture(scope="module")
def logs_of_a_fit(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("fit")):
        sites().to_csv("sites.csv", index=False)
        fairmeta(f"fit {DATA} --trainer.max_steps 3 --trainer.accelerator cpu")
        return Path("lightning_logs").resolve()


@pytest.fixture
def checkpoint(logs_of_a_fit):
    shutil.copytree(logs_of_a_fit, "lightning_logs")
    return str(next(Path("lightning_logs").rglob("*.ckpt")))


@pytest.mark.parametrize("rows", ["new.csv", "new.parquet"])
def test_adapt_and_predict_do_what_python_does_a_part_at_a_time(checkpoint, rows, monkeypatch):
    new = sites((220,), seed=3).assign(site="new")
    new[:20].to_csv("labelled.csv", index=False)
    new[20:].drop(columns="outcome").to_csv("others.csv", index=False)
    NEW.to_parquet("new.parquet")
    expected = DecisionPDFM.load_from_checkpoint(checkpoint).adapt(new[:20], new[20:])
    expected = pd.concat([expected.predict(NEW), expected.predict_proba(NEW)], axis=1)

    monkeypatch.setattr("lightning_fairmeta.serving.routing._CELLS_AT_ONCE", 2500)
    fairmeta(f"adapt {checkpoint} --unlabelled others.csv labelled.csv --out site")
    fairmeta(f"predict site {rows} --out out.csv")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected.assign(version=load("site").version), atol=1e-6)
    assert [len(cells) for cells, _ in load("site").predict_in_parts(rows, Dialect())] == [500, 220]


def test_evaluate_prints_the_gap_of_the_predictions(checkpoint, capsys):
    new = sites((420,), seed=3).assign(site="new")
    new[:20].to_csv("labelled.csv", index=False)
    new[20:].to_csv("held-out.csv", index=False, sep="~")
    fairmeta("adapt lightning_logs labelled.csv --out site")
    fairmeta("predict site held-out.csv --separator ~ --out out.csv")
    rows = new[20:].assign(selected=pd.read_csv("out.csv")["prediction"].eq("yes").to_numpy())
    rates = rows[rows["outcome"] == "yes"].groupby("sex")["selected"].mean()
    capsys.readouterr()

    fairmeta("evaluate site held-out.csv --separator ~ --criterion equal_opportunity --max_gap 0.9 --confidence 0.8")
    printed = capsys.readouterr().out
    assert "equal opportunity gap of at most 0.9: met" in printed
    assert f"the gap is {abs(rates['f'] - rates['m']):.3f} (80% interval" in printed
    assert re.search(rf"\n *f +{(rows['sex'] == 'f').sum()} +\S+ +{rates['f']:.3f} ", printed)
    assert "demographic_parity" in printed
    fairmeta("evaluate site labelled.csv --max_gap 0.99")
    assert "in-sample" in capsys.readouterr().out


def test_adapt_takes_the_newest_checkpoint_of_a_resumed_run_and_says_so(checkpoint, capsys):
    fairmeta("fit --config lightning_logs/version_0/config.yaml --ckpt_path last --trainer.max_steps 5")
    capsys.readouterr()
    fairmeta("adapt lightning_logs new.csv --out site")
    assert re.search("Taking the newest, .*step=5.ckpt", capsys.readouterr().out)
    (newest,) = Path("lightning_logs").rglob("*step=5.ckpt")
    expected = DecisionPDFM.load_from_checkpoint(newest).adapt("new.csv")
    assert load("site").predict_proba(NEW).equals(expected.predict_proba(NEW))


def test_adapt_does_not_choose_among_the_checkpoints_of_different_runs(checkpoint, capsys):
    fairmeta("fit --config lightning_logs/version_0/config.yaml --model.max_gap 0.05")
    shutil.move(next(Path("lightning_logs/version_1").rglob("*.ckpt")), "lightning_logs/other.ckpt")
    with pytest.raises(SystemExit, match="2"):
        fairmeta("adapt lightning_logs sites.csv --out site")
    assert re.search("several checkpoints.*other.ckpt.*step=3.ckpt", capsys.readouterr().err)


def test_a_label_that_looks_like_a_formula_stays_text():
    table = sites().replace({"outcome": {"yes": "=1+1", "no": "@no"}})
    model = DecisionPDFM()
    trainer().fit(model, datamodule(table, positive="=1+1"))
    model.adapt().save("site")
    fairmeta("predict site sites.csv --out out.csv")
    assert set(pd.read_csv("out.csv")["prediction"]) == {"'=1+1", "'@no"}


def test_a_predict_that_fails_leaves_the_files_as_they_were(checkpoint, capsys):
    fairmeta(f"adapt {checkpoint} new.csv --out site")
    NEW.assign(skill=[1] * 719 + ["high"]).to_csv("broken.csv", index=False)
    fairmeta("predict site new.csv --out out.csv")
    earlier = Path("out.csv").read_text()
    for command, message in {
        "broken.csv --out out.csv": "'high'",
        "out.csv --out out.csv": "is an input",
    }.items():
        with pytest.raises(SystemExit, match="2"):
            fairmeta(f"predict site {command}")
        assert message in capsys.readouterr().err
        assert Path("out.csv").read_text() == earlier


def test_a_repeated_flag_adds_to_its_list(capsys):
    fairmeta(f"inspect {DATA} --data.sensitive=colour --data.test_tasks site-1 --data.test_tasks [site-2] --json")
    found = json.loads(capsys.readouterr().out)
    assert [column["name"] for column in found["columns"] if column["role"] == "sensitive"] == ["colour", "sex"]
    assert [task["task"] for task in found["tasks"] if task["split"] == "test"] == ["site-1", "site-2"]
    assert printed_config(f"fit {DATA} --data.sensitive colour", capsys)["data"]["sensitive"] == ["sex", "colour"]
    assert printed_config(f"compare {DATA} --shots 5 --shots 10", capsys)["shots"] == [5, 10]
    assert printed_config(f"compare {DATA} --grid 1 --grid 10", capsys)["grid"] == [1, 10]


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        ("--data.missing -999 --data.missing n.d.", ["-999", "n.d."]),
        ("--data.missing.skill -1 --data.missing.skill 99", {"skill": ["-1", "99"]}),
        ("--data.missing '{skill: -1}' --data.missing '{proxy: [8, 9]}'", {"skill": -1, "proxy": [8, 9]}),
    ],
)
def test_repeated_codes_for_missing_values_all_count(flags, missing, capsys):
    assert printed_config(f"inspect {DATA} {flags}", capsys)["data"]["missing"] == missing


@pytest.mark.parametrize("name", ["yes", "007", "1.10", ">50K", "a: b", "#", "~", "-1"])
def test_an_audits_names_keep_their_spelling(name):
    rows = pd.DataFrame({name: ["f", "m"] * 10, "hired": [name, name, "other", name] * 5})
    rows.to_csv("rows.csv", index=False)
    main(["audit", "--decision", "hired", "--sensitive", name, "rows.csv", "--positive", name, "--max_gap", "none"])
    assert pd.read_csv("audit/groups.csv")["selection_rate"].tolist() == [0.5, 1]


def test_audit_takes_every_option_of_the_function_and_prints_its_notes(capsys):
    rows = sites().assign(n=3, id=[f"p{number // 2}" for number in range(720)])
    rows.loc[:59, "sex"] = ["null", "007", "x"] * 20
    rows.loc[60, "skill"] = -0.5
    rows.to_csv("rows.csv", index=False)
    common = "audit rows.csv --score_column skill --threshold -0.5 --sensitive sex --task site --title 'May: 007'"
    for flags, options in {
        "--count n --adverse --min_ratio 0.5": {"count": "n", "adverse": True, "min_ratio": 0.5},
        "--person id --min_ratio auto --adverse false": {"person": "id"},
        "--target outcome --criterion equalized_odds": {"target": "outcome", "criterion": "equalized_odds"},
    }.items():
        fairmeta(f"{common} --missing [null,007] --missing x --min_cell 0 {flags}")
        named = {"sensitive": "sex", "task": "site", "missing": ["null", "007", "x"], "min_cell": 0}
        expected = audit("rows.csv", score_column="skill", threshold=-0.5, **named, **options)
        printed = capsys.readouterr().out
        assert expected.notes and all(line in printed for line in str(expected).splitlines())
        assert pd.read_csv("audit/tasks.csv")["gap_high"].tolist() == pytest.approx(expected.tasks["gap_high"].tolist())
    assert "May: 007" in Path("audit/audit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["adapt", "audit", "dashboard", "evaluate", "export", "predict"])
def test_every_flag_has_help(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match="0"):
        fairmeta(f"{command} --help")
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) >= 2
    assert [entry for entry in entries if re.search(r"  \((type|required)", entry)] == []


def test_test_takes_a_folder_with_one_checkpoint(checkpoint, capsys):
    printed = []
    for path in (checkpoint, "lightning_logs"):
        fairmeta(f"test {DATA} --ckpt_path {path}")
        printed.append(re.search(r"test/loss\D+([\d.]+)", capsys.readouterr().out)[1])
    assert printed[0] == printed[1]
