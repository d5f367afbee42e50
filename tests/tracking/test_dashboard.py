"""The panels against real offline runs, and the workspace against a mock server."""

import json
import threading

import pytest
from pytorch_lightning.loggers import WandbLogger
from wandb_workspaces import workspaces

from lightning_fairmeta import FairBatch, FairnessReport
from lightning_fairmeta.cli import main
from lightning_fairmeta.methods.catalogue import METHODS
from lightning_fairmeta.reporting import tracking
from tests.fairbatch import helpers as plain
from tests.helpers import datamodule, trainer
from tests.label_types import helpers as typed
from tests.tracking.helpers import assert_full, finished, patterns_of
from tests.tracking.server import Server


@pytest.mark.slow
def test_a_run_of_each_kind_fills_its_panels_and_has_one_for_each_gap():
    kinds = [(name, "binary") for name in METHODS] + [("PDFM", "multiclass"), ("DecisionPDFM", "continuous")]
    for name, target_type in kinds:
        is_binary = target_type == "binary"
        data = datamodule(draws=1) if is_binary else typed.datamodule(target_type, draws=1)
        model = METHODS[name]()
        run = trainer(logger=WandbLogger(), callbacks=[] if is_binary else [FairnessReport()], log_every_n_steps=2)
        run.fit(model, data)
        if not is_binary:
            run.test(model, data, verbose=False)
        record = finished()
        workspace = tracking.build_workspace("team", "project", record["summary"])
        assert_full(workspace, record["summary"])
        leading = workspace.sections[0].panels[0]
        assert (leading.x, leading.y) == ("val/guarded_gap", f"val/{model.schema.label_type.measures[0]}")
        assert (record["config"]["method"], record["config"]["table"]) == (name, "DataFrame")


@pytest.mark.slow
def test_fairbatch_on_a_plain_model_fills_its_panels():
    rows, held_out = plain.biased(512), plain.biased(256, seed=5)
    fair = FairBatch(*rows.tensors[1:3], val_groups=held_out.tensors[2], seed=0)
    plain.trainer(fair, logger=WandbLogger(), max_epochs=2).fit(plain.Validated(), *map(plain.loader, (rows, held_out)))
    summary = finished()["summary"]
    workspace = tracking.build_workspace("team", "project", summary)
    assert_full(workspace, summary)
    assert [section.name for section in workspace.sections] == ["Accuracy against the gap", "FairBatch"]


@pytest.fixture
def server(monkeypatch, tmp_path):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for variable in ("WANDB_MODE", "WANDB_ENTITY", "WANDB_PROJECT", "WANDB_APP_URL"):
            monkeypatch.delenv(variable, raising=False)
        yield server
        server.shutdown()


@pytest.mark.slow
def test_the_dashboard_is_one_view_that_follows_the_projects_runs(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "fair")
    main(["dashboard"])
    printed = capsys.readouterr()
    url = printed.out.strip()
    assert url.startswith(f"{server.url}/team/fair?") and "no run of this package yet" in printed.err
    saved = workspaces.Workspace.from_url(url)
    assert patterns_of(saved) == patterns_of(tracking.build_workspace("team", "fair"))

    saved.sections.append(workspaces.Section(name="Mine"))
    saved.runset_settings.query = "baseline"
    saved.save()
    summary = {"trainer/global_step": 9, "val/rmse": 2.0, "val/guarded_gap": 0.1, "val/cons": "NaN"}
    server.projects["fair"] = [summary, {"test/parity_gap": 0.2}]
    main(["dashboard", "--entity", "team"])
    assert capsys.readouterr().out.strip() == url and len(server.views) == 1
    saved = workspaces.Workspace.from_url(url)
    assert_full(saved, summary | {"test/parity_gap": 0.2})
    assert (saved.sections[-1].name, saved.runset_settings.query) == ("Mine", "baseline")

    main(["dashboard", "--project", "other"])
    assert [view["projectName"] for view in server.views.values()] == ["fair", "other"]
    assert "val/accuracy" in json.dumps(server.views["view-1"])

    server.refusal = "permission denied"
    with pytest.raises(SystemExit, match="2"):
        main(["dashboard"])
    refusal = capsys.readouterr().err.splitlines()[-1]
    assert refusal.startswith("fairmeta: error: W&B did not save the workspace") and server.refusal in refusal


def test_the_dashboard_says_what_it_lacks(monkeypatch, capsys):
    for message in ("W&B is offline", "its extra 'wandb'"):
        with pytest.raises(SystemExit, match="2"):
            main(["dashboard", "--entity", "team"])
        assert message in capsys.readouterr().err
        monkeypatch.setattr(tracking, "find_spec", lambda _: None)
