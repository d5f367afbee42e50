from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from lightning_fairmeta import TaskCorrection, compare
from lightning_fairmeta.cli import main
from lightning_fairmeta.comparison import candidates, protocol, rivals, runner
from lightning_fairmeta.comparison.results import estimate
from lightning_fairmeta.comparison.tree_rivals import CorrectedTrees, CrossFitted
from lightning_fairmeta.correction.aim import Aim
from tests.helpers import datamodule, sites

HOSTILE = ["<script>alert(1)</script>", "=1+1", "$x^$", "東京"]
TABLE = sites((100,) * 4 + (10,)).replace({"site": dict(zip(sites().site.unique(), HOSTILE, strict=False))})
RIVALS = ["constant", "pooled_linear", "pooled_fairlearn", "site_fairlearn"]
RIVALS += ["pooled_trees", "trees_fairlearn", "trees_site_thresholds", "trees_corrected"]
QUICK = {"folds": 2, "steps": 30, "workers": 1}


def data(table=TABLE):
    return datamodule(table, draws=1)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    methods = ["DecisionPDFM", "fairmaml", "PDFM+FairBatch"]
    with pytest.warns(UserWarning, match=r"FairMAML \(5 shots, seed 0, fold 0, weight 1e\+30\) failed: DivergedError"):
        return compare(data(), methods, shots=[3, 5], grid=[10, 1e30], folds_run=1, out=folder, **QUICK), folder


def test_folds_test_every_task_that_can_show_a_gap_once():
    splits = pd.concat([fold.describe() for fold in protocol.folds(data(), 2, seed=0)])
    assert sorted(splits.query("split == 'test'")["task"]) == sorted(HOSTILE)


def test_the_results_have_a_row_for_each_method_and_shots(compared):
    results, folder = compared
    assert results["method"].unique().tolist() == ["DecisionPDFM", "FairMAML", "PDFM+FairBatch", *RIVALS]
    assert (len(results), set(results["tasks"]), set(results["failed"])) == (22, {2}, {0})
    assert (results["accuracy_low"] <= results["accuracy"]).all()
    assert results.query("method == 'FairMAML'")["weights"].tolist() == ["10", "10"], "the other weight failed"
    assert results.query("method == 'constant'")[["constant", "parity_gap"]].to_numpy().tolist() == [[1, 0]] * 2
    numbers = results.select_dtypes("number").columns
    pd.testing.assert_frame_equal(pd.read_csv(folder / "results.csv")[numbers], results[numbers])


def test_the_pooled_rival_is_scikit_learns_on_the_scored_rows(compared):
    fold = next(protocol.folds(data(), 2, seed=0))
    training = TABLE.site.isin(fold.describe().query("split == 'train'")["task"])
    features, y = fold.task_set.schema.encoder.transform(TABLE), (TABLE.outcome == "yes").to_numpy()
    model = LogisticRegression(C=0.1).fit(features[training], y[training])
    accuracies = []
    for draw in fold.test_dataloader().batches[0]:
        assert (len(draw.support), len(draw.unlabelled), len(draw.scored)) == (10, 45, 45)
        accuracies.append(model.score(features[draw.scored], y[draw.scored]))
    row = compared[0].query("method == 'pooled_linear' and shots == 5")
    assert row["accuracy"].item() == pytest.approx(np.mean(accuracies))


def test_a_rival_that_needs_the_group_is_marked_and_does_not_compete(compared):
    results, folder = compared
    assert set(results["method"][results["needs_group"]]) == {"trees_fairlearn", "trees_site_thresholds"}
    assert (folder / "report.html").read_text(encoding="utf-8").count("trees_fairlearn<small>needs the group") == 2
    choice, _, rest = results.attrs["finding"].partition("trees_fairlearn, which needs each row's group")
    assert "trees_fairlearn" not in choice and rest


def test_the_corrected_trees_are_task_correction_over_their_scores():
    table = sites((300,) * 8)
    fold = datamodule(table, draws=1, unlabelled=0.5)
    fitted, features = CrossFitted(fold, Aim()), fold.task_set.schema.encoder.transform(table)
    held_out = dict(zip(fitted.rows.features[:, 0].tolist(), fitted.logits, strict=True))
    scores = map(held_out.get, features[:, 0].tolist(), fitted.trees.logits(features))
    table = table.assign(risk=list(scores))
    fair = TaskCorrection("risk").fit(datamodule(table))
    loader = fold.test_dataloader()
    logits = CorrectedTrees(fold, fitted, Aim())(next(iter(loader)), loader.unlabelled(0))
    for draw, own in zip(loader.batches[0], logits, strict=True):
        site = fair.adapt(table.iloc[draw.support], table.iloc[draw.unlabelled])
        assert ((site.predict(table.iloc[draw.scored]) == "yes") == (own > 0).numpy()).mean() > 0.97
    assert log_loss(fitted.rows.targets, expit(fitted.logits)) > 1.2 * log_loss(
        fitted.rows.targets, expit(fitted.trees.of_rows(fitted.rows))
    )


@pytest.mark.slow
def test_a_criterion_is_what_the_fair_methods_close_and_all_are_judged_by():
    table, options = sites((1500,) * 5), QUICK | {"folds_run": 1, "out": "out"}
    parity = compare(data(table), [], **options).set_index("method")
    results = compare(data(table), "DecisionPDFM", criterion="equal_opportunity", **options).set_index("method")
    assert set(results["criterion"]) == {"equal_opportunity"} and "of equal opportunity" in results.attrs["finding"]
    measured = pd.read_csv("out/tasks.csv").groupby("method")["opportunity_gap"].mean()
    assert results["true_gap"]["pooled_trees"] == pytest.approx(measured["pooled_trees"], abs=0.015)
    assert results["opportunity_gap"].to_dict() == pytest.approx(measured.to_dict())
    assert (results["worst_opportunity_gap"] >= results["opportunity_gap"]).all()
    assert parity["true_gap"]["pooled_trees"] > results["true_gap"]["pooled_trees"] + 0.1
    for method in ("pooled_fairlearn", "trees_fairlearn", "trees_site_thresholds", "trees_corrected", "DecisionPDFM"):
        assert measured[method] < measured["pooled_trees"] / 2 and results["parity_gap"][method] > 0.1


def test_no_shared_file_gives_away_the_gap_of_a_few_people():
    table = sites((200,) * 4)
    positive_women = table[(table["sex"] == "f") & (table["outcome"] == "yes")]
    beyond_nine = positive_women[positive_women.groupby("site").cumcount() >= 9]
    options = QUICK | {"folds_run": 1, "out": "out", "criterion": "equal_opportunity"}
    results = compare(data(table.drop(index=beyond_nine.index)), [], **options)
    assert results["worst_opportunity_gap"].notna().all()
    assert pd.read_csv("out/results.csv")["worst_opportunity_gap"].isna().all()
    tasks = pd.read_csv("out/tasks.csv")
    assert tasks["parity_gap"].notna().all()
    assert tasks.filter(regex="^opportunity_gap|square").isna().all(axis=None)


def test_the_report_needs_no_other_file_and_names_stay_text(compared):
    results, folder = compared
    tags, words = [], []

    class Page(HTMLParser):
        handle_data = staticmethod(words.append)

        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    Page().feed((folder / "report.html").read_text(encoding="utf-8"))
    assert {tag for tag, _ in tags}.isdisjoint({"script", "link", "iframe"})
    assert [attributes["src"][:14] for _, attributes in tags if "src" in attributes] == ["data:image/svg"] * 4
    assert {*HOSTILE, results.attrs["finding"]} <= set(words)
    assert not any("shots" in word.lower() for word in words)
    explained = [word.strip() for word in words if word.strip()]
    entrants = candidates.CANDIDATES | candidates.RIVALS
    assert all(explained[explained.index(entrants[name].summary) - 1] == name for name in results["method"])
    assert set(pd.read_csv(folder / "tasks.csv")["task"]) < {"'=1+1", *HOSTILE} - {"=1+1"}


@pytest.mark.slow
def test_an_interrupted_comparison_goes_on_from_its_finished_runs(monkeypatch):
    expected, execute, started = compare(data(), "MaskedMAML", **QUICK), runner.execute, []

    def interrupted_at_the_fourth(run, *arguments, **options):
        started.append(run)
        if len(started) == 4:
            raise KeyboardInterrupt
        return execute(run, *arguments, **options)

    monkeypatch.setattr(runner, "execute", interrupted_at_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        compare(data(), "MaskedMAML", out="out", **QUICK)
    pd.testing.assert_frame_equal(compare(data(), "MaskedMAML", out="out", **QUICK), expected)
    assert len(started) == 18 + 1
    compare(data(TABLE.assign(skill=-TABLE.skill)), [], out="out", **QUICK)
    assert len(started) == 19 + 16, "another table reuses nothing"


@pytest.mark.slow
def test_a_failed_run_is_reported_and_ends_no_other():
    with pytest.warns(UserWarning, match=r"FairMAML \(5 shots, seed 0, fold 0, weight 1e\+30\) failed: DivergedError"):
        results = compare(data(), "FairMAML", grid=[1e30], out="out", **QUICK).set_index("method")
    assert results["failed"].to_dict() == {"FairMAML": 2} | dict.fromkeys(RIVALS, 0)
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "2 of 2 runs failed" in page and "against the number of labelled rows" not in page


@pytest.mark.slow
def test_the_command_on_two_workers_gives_the_results_of_the_function(compared, capsys):
    TABLE.to_csv("sites.csv", index=False)
    command = (
        "compare --data.table sites.csv --data.task site --data.target outcome --data.sensitive sex --data.shots 5 "
        "--data.tasks_per_batch 4 --data.val_tasks 1 --data.draws 1 --methods DecisionPDFM --folds 2 --steps 30 "
        "--folds_run 1 --workers 2 --out out"
    )
    main(command.split())
    written = pd.read_csv("out/results.csv").set_index("method")["parity_gap"]
    assert written.to_dict() == pytest.approx(
        compared[0].query("shots == 5").set_index("method")["parity_gap"][written.index].to_dict()
    )
    assert "out/report.html" in capsys.readouterr().out


def test_intervals_resample_tasks_so_that_more_seeds_do_not_narrow_them():
    values = np.random.default_rng(0).normal(size=100)
    records = pd.DataFrame({"task": range(100), "accuracy": values})
    mean, low, high = estimate(pd.concat([records] * 5), "accuracy")
    assert (mean, high - low) == pytest.approx((values.mean(), 2 * 1.96 * values.std() / 10), rel=0.06)
    seldom = pd.DataFrame({"task": ["a"] * 4 + ["b"] * 4, "squared_gap": [0] * 4 + [0.8] + [np.nan] * 3})
    assert estimate(seldom, "true_gap")[0] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"methods": "PDFN"}, "no method 'PDFN'"),
        (TABLE, {"folds": 9}, "Only 4 tasks have 30 rows"),
        (TABLE, {"criterion": "parity"}, "criterion='parity' is not known"),
        (TABLE, {"shots": [0]}, "shots must be"),
    ],
)
def test_a_mistake_is_named_before_any_run(table, options, message):
    with pytest.raises(ValueError, match=message):
        compare(data(table), **QUICK | options)


@pytest.mark.slow
def test_a_comparison_runs_inside_a_slurm_job(monkeypatch):
    def compared():
        return compare(data(), ["PDFM", "PDFM+FairBatch"], **QUICK | {"steps": 3}).filter(regex="method|accuracy|gap")

    expected = compared()
    job = {"NTASKS": 8, "NTASKS_PER_NODE": 8, "NNODES": 1, "JOB_NAME": "fair", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    pd.testing.assert_frame_equal(compared(), expected)
    assert expected["accuracy"].notna().all()


@pytest.mark.parametrize("groups", [pytest.param([0, 1], marks=pytest.mark.slow), [1, 0, 1, 0], [0, 1, 2, 1]], ids=str)
def test_fairlearn_is_fitted_and_fair_where_the_group_tells_the_label(groups):
    groups = np.array(groups)
    features, targets = np.random.default_rng(0).normal(size=(len(groups), 3)), np.arange(len(groups)) % 2.0
    decide = rivals._fairlearn([features, targets, groups], "demographic_parity", seed=0)  # noqa: SLF001
    selected = pd.Series(decide(features.repeat(10_000, 0)) > 0)
    assert np.ptp(selected.groupby(groups.repeat(10_000)).mean()) < 0.05
