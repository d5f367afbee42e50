"""Periods on the page, in files, in W&B and from the shell."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_fairmeta import FairnessReport
from lightning_fairmeta.cli import main
from lightning_fairmeta.errors import InputError
from tests.audit.helpers import quiet
from tests.over_time.logs import audit_counts, audit_log, counts_of, months_of, people_of
from tests.over_time.test_history import binary
from tests.rollout.helpers import Page

REPAID = [*months_of("a", [0], 30, 50), *months_of("a", [1], 50, 30)]
LATE = [*months_of("a", range(12), 500, 500, 1000), *months_of("a", [12], 300, 700, 1000)]


def test_the_page_draws_each_period_with_its_sign_beside_the_total(tmp_path):
    audit_counts(*REPAID).save(tmp_path)
    page = Page(tmp_path / "audit.html")
    (bars,) = (values["d"] for _, values in page.tags if values.get("class") == "bars")
    first, second = (float(bar.split("v")[1]) for bar in bars.split("M")[1:])
    (line,) = (values["points"] for tag, values in page.tags if tag == "polyline")
    heights = [float(point.split(",")[1]) for point in line.split()]
    assert first == -second > 0 and heights[0] - heights[1] == pytest.approx(first)
    assert all(text in page.text for text in ("f minus m", "2027-02", "-0.200", "+0.200"))


@pytest.mark.slow
def test_the_names_of_periods_stay_text_and_the_files_are_replaced_together(tmp_path):
    log = people_of(*REPAID).replace({"2027-01": "<script>", "2027-02": "=1+1"})
    audit_log(log).save(tmp_path)
    assert "script" not in dict(Page(tmp_path / "audit.html").tags)
    assert pd.read_csv(tmp_path / "periods.csv")["period"].tolist() == ["<script>", "'=1+1"]
    audit_log(log, period=None).save(tmp_path)
    assert not (tmp_path / "periods.csv").exists()
    (tmp_path / "periods.csv").write_text("my,own\n")
    with pytest.raises(InputError, match="overwrite"):
        audit_log(log).save(tmp_path)


@pytest.mark.slow
def test_the_shell_fails_on_a_recent_verdict_after_writing_its_files():
    counts_of(*LATE).to_csv("log.csv", index=False)
    command = shlex.split("audit log.csv --decision hired --sensitive sex --task site --count n --period month")
    main([*command, "--fail_on", "not_met", "--window", "13", "--capacity", "{a: 0.4}"])
    assert pd.read_csv("audit/tasks.csv")[["verdict", "off_capacity"]].iloc[0].tolist() == ["met", True]
    with pytest.raises(SystemExit, match="3"):
        main([*command, "--fail_on", "not_met", "--window", "1", "--capacity", "0.5"])
    assert pd.read_csv("audit/tasks.csv")["recent_verdict"].tolist() == ["not met"]


@quiet
@pytest.mark.slow
def test_the_shell_gives_the_history_of_a_folder(capsys):
    sites, log, _ = binary()
    sites.save("sites")
    main(["audit", "sites", "--window", "2"])
    sites.history(window=2).save("expected")
    for name in ("periods.csv", "tasks.csv", "audit.html"):
        assert Path("audit", name).read_bytes() == Path("expected", name).read_bytes()
    log.to_csv("log.csv", index=False)
    for arguments, cause in ((["log.csv", "--period", "month"], "decide anew"), (["--capacity", "0.2"], "--capacity")):
        with pytest.raises(SystemExit, match="2"):
            main(["audit", "sites", *arguments])
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_wandb_gets_the_curves_without_the_small_periods(tmp_path, monkeypatch):
    import wandb

    for variable in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    with wandb.init(mode="offline") as run:
        FairnessReport.log_audit(
            audit_counts(*REPAID, *months_of("a", [2], 1, 2, 3), *months_of("a", [3], 49, 48)), run
        )
    wandb.teardown()

    def logged(pattern):
        content = json.loads(next(Path(run.dir).glob(f"media/table/audit/{pattern}*.json")).read_text())
        return pd.DataFrame(content["data"], columns=content["columns"])

    assert logged("periods")["hidden"].tolist() == [False, False, True, True]
    np.testing.assert_allclose(logged("signed_gap/sex")["signed_gap"], [-0.2, 0.2])
    assert logged("total_signed_gap/sex")["period_number"].tolist() == [1, 2, 4]
