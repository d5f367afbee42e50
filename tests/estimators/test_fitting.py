"""What an estimator is given, and what is made of its scores."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from lightning_fairmeta import EpisodicDataModule, TaskCorrection, load
from tests.estimators.helpers import FEATURES, Spy, earlier, fit, forest, later, pipeline, shared
from tests.helpers import ROLES, sites

pytestmark = pytest.mark.filterwarnings("ignore:The summary has cautions", "ignore:Closing the gap costs")


def with_all_types(table):
    rng = np.random.default_rng(5)
    count = len(table)
    return table.assign(
        patient_id=np.arange(count),
        age=rng.integers(18, 70, count),
        visits=pd.array(np.where(rng.random(count) < 0.1, None, rng.integers(5, size=count)), "Int64"),
        weight=rng.integers(100, 200, count).astype("float32") / 2,
        smoker=rng.random(count) < 0.3,
        stage=pd.Categorical(rng.choice(["low", "mid", "high"], count), ["low", "mid", "high"], ordered=True),
        ward=pd.Categorical(rng.choice([3, 7, 11], count)),
        came=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**7, size=count), unit="s"),
    )


def test_the_estimator_gets_the_features_in_their_own_types_however_rows_come():
    table = with_all_types(earlier())
    spy = Spy()
    with pytest.warns(UserWarning, match="patient_id"):
        fair = fit(spy, table, test_tasks=["site-3"], kinds={"ward": "category"})
    own = table.drop(columns=["site", "sex", "outcome", "patient_id"])
    assert vars(spy) == {}
    pd.testing.assert_frame_equal(fair.estimator_.trained_on, own[:450])
    assert fair.estimator_.labels.tolist() == (table["outcome"][:450] == "yes").tolist()

    site = fair.adapt()
    rows = table[450:460].iloc[:, ::-1].rename(columns=str.upper)
    rows["COLOUR"] = rows["COLOUR"].str.title()
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    for given, count in [(rows, 10), ("rows.csv", 10), ("rows.parquet", 10), (rows.iloc[0].to_dict(), 1)]:
        site.predict(given)
        pd.testing.assert_frame_equal(
            fair.estimator_.asked[-count:].reset_index(drop=True), own[450 : 450 + count].reset_index(drop=True)
        )

    site.predict(rows.assign(AGE=[30.5, np.nan] * 5, COLOUR="mauve"), check=False)
    np.testing.assert_array_equal(fair.estimator_.asked["age"][-2:], [30.5, np.nan])
    assert fair.estimator_.asked["colour"].iloc[-1] == "mauve"


@pytest.mark.slow
def test_it_decides_as_a_column_of_scores_that_were_held_out_by_hand():
    fair, models = shared()
    table = earlier()
    labels = table["outcome"] == "yes"
    held_out = cross_val_predict(
        forest(), table[FEATURES], labels, groups=table["site"], cv=GroupKFold(4), method="predict_proba"
    )
    table["risk"] = held_out[:, 1]
    by_hand = TaskCorrection("risk", max_gap=0.05, group_aware=True).fit(table, **ROLES, verbose=False)
    rows = later()
    scored = rows.assign(risk=forest().fit(table[FEATURES], labels).predict_proba(rows[FEATURES])[:, 1])
    assert fair.estimator_.predict_proba(rows[FEATURES])[:, 1].tolist() == scored["risk"].tolist()
    theirs = by_hand.adapt_all(scored, verbose=False).predict(scored)
    assert (models.predict(rows) == theirs).mean() > 0.9


def test_every_call_takes_raw_rows():
    _, models = shared()
    rows = later(seed=2)
    decided = models.predict(rows)
    assert (decided == rows["outcome"]).mean() > 0.75
    assert models.explain(rows)["prediction"].tolist() == decided.tolist()
    assert models.predict(rows.iloc[0].to_dict()).tolist() == [decided[0]]
    north = rows["site"] == "north"
    rates = (decided[north] == "yes").groupby(rows["sex"]).mean()
    gap = pytest.approx(rates.max() - rates.min())
    assert models["north"].evaluate(rows[north]).gap == gap
    assert models.audit(rows).tasks.set_index("task").loc["north", "gap"] == gap
    assert models.update(rows, period="2027-01").history().tasks.set_index("task").loc["north", "gap"] == gap
    with pytest.raises(ValueError, match="'skill' is far"):
        models.predict(rows.assign(skill=1000 * rows["skill"]))


def ranks_like(scores, values):
    return spearmanr(scores, values).statistic > 0.8


@pytest.mark.slow
def test_a_positive_that_sorts_first_is_the_one_that_is_scored():
    search = GridSearchCV(pipeline(LogisticRegression()), {"logisticregression__C": [0.1, 1]}, cv=2, scoring="f1")
    rows = later()
    site = fit(search, positive="no").adapt()
    assert ranks_like(site.explain(rows)["score_before"], -(1.5 * rows["skill"] + rows["proxy"]))
    assert (site.predict(rows) == rows["outcome"]).mean() > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("model", [LogisticRegression(), RidgeClassifier()], ids=["probabilities", "margins"])
def test_classes_keep_their_columns_where_a_fold_lacks_one(model):
    def graded(table):
        return table.assign(outcome=pd.cut(table["skill"] + table["proxy"] / 3, [-9, -0.6, 0.3, 9], labels=list("abc")))

    table = graded(earlier())
    table = table[(table["outcome"] != "a") | (table["site"] == "site-0")]
    fair = fit(pipeline(model), table, positive=None, target_type="multiclass", val_tasks=["site-1"], check=False)
    rows = graded(later())
    chances = fair.adapt().predict_proba(rows)
    assert chances["c"][rows["outcome"] == "c"].mean() > 0.6
    assert chances["a"][rows["outcome"] == "a"].mean() > chances["a"][rows["outcome"] == "c"].mean()


@pytest.mark.slow
def test_a_number_is_predicted_in_its_own_unit():
    def paid(table):
        return table.assign(
            outcome=50_000 + 9000 * table["skill"] + np.random.default_rng(0).normal(0, 3000, len(table))
        )

    fair = fit(pipeline(LinearRegression()), paid(earlier()), positive=None, target_type="continuous")
    rows = paid(later())
    assert fair.estimator_.predict(rows[FEATURES]).mean() == pytest.approx(rows["outcome"].mean(), abs=1000)
    assert (fair.adapt().predict(rows) - rows["outcome"]).std() < 3500


@pytest.mark.slow
def test_lightgbm_takes_categories_from_a_file():
    lightgbm = pytest.importorskip("lightgbm")

    def by_colour(table):
        return table.assign(outcome=table["outcome"].mask((table["colour"] == "red") & (table["skill"] > -1), "yes"))

    by_colour(sites((300,) * 4)).to_csv("earlier.csv", index=False)
    model = lightgbm.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1)
    fair = fit(model, "earlier.csv", kinds={"colour": "category"})
    fair.save("fair")
    site = load("fair", estimator=fair.estimator_).adapt()
    row = {"skill": -0.7, "proxy": 0.0, "sex": "f"}
    assert [site.predict(row | {"colour": colour})[0] for colour in ("red", "blue")] == ["yes", "no"]


@pytest.mark.slow
def test_only_a_group_aware_fit_gives_the_protected_column_to_a_pipeline_that_names_it():
    columns = make_column_transformer((OneHotEncoder(), ["colour", "sex"]), remainder="passthrough")
    model = make_pipeline(columns, LogisticRegression())
    assert fit(model).estimator_.feature_names_in_.tolist() == [*FEATURES, "sex"]
    with pytest.raises(ValueError, match="failed to fit"):
        fit(model, group_aware=False)


def refuse_impossible_rows(features):
    if (features["end"] < features["start"]).any():
        raise ValueError("ends before it starts")
    return features[["skill", "proxy"]]


@pytest.mark.slow
def test_a_pipeline_may_refuse_made_up_rows():
    table = earlier().assign(start=np.random.default_rng(0).normal(size=600))
    table["end"] = table["start"] + np.random.default_rng(1).random(600)
    fair = fit(make_pipeline(FunctionTransformer(refuse_impossible_rows), LogisticRegression()), table)
    fair.save("fair")
    assert (load("fair", estimator=fair.estimator_).adapt().predict(table) == table["outcome"]).mean() > 0.75


class Ranks(Spy):
    def decision_function(self, features):
        return features["skill"].rank(pct=True)


@pytest.mark.parametrize(
    ("estimator", "options", "said"),
    [
        (LogisticRegression(), {}, "could not convert string.*'colour'"),
        (LogisticRegression, {}, r"LogisticRegression\(\)"),
        (print, {}, "score_column="),
        (LinearRegression(), {"drop": "colour"}, "no method predict_proba"),
        (DummyClassifier(strategy="uniform"), {}, "has learned nothing"),
        (Ranks(), {}, "depends on the other rows"),
        (Spy(), {"test_tasks": 3, "val_tasks": 0}, "two tasks"),
        (Spy(), {"capacity": 0.1}, "takes no capacity="),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(estimator, options, said):
    with pytest.raises(ValueError, match=said):
        fit(estimator, **options)


def test_one_source_of_scores_and_of_settings_is_given():
    for arguments in ({}, {"score_column": "risk", "estimator": Spy()}, {"score_column": Spy()}):
        with pytest.raises(ValueError, match="estimator="):
            TaskCorrection(**arguments)
    with pytest.raises(ValueError, match="Give task= to it"):
        TaskCorrection("skill").fit(EpisodicDataModule(earlier(), **ROLES), task="site")


@pytest.mark.slow
def test_without_the_group_at_prediction_it_is_estimated_from_the_proxies_alone():
    fair = TaskCorrection(estimator=Spy(), max_gap=0.1, proxies=["proxy"])
    site = fair.fit(earlier(), **ROLES, verbose=False).adapt()
    rows = later().drop(columns="sex")
    corrections = [site.explain(rows.assign(proxy=proxy), check=False)["correction"] for proxy in (0.0, 1.0)]
    assert list(fair.estimator_.asked) == FEATURES
    assert [correction.std() for correction in corrections] == pytest.approx([0, 0], abs=1e-5)
    assert corrections[0].mean() > corrections[1].mean()


@pytest.mark.slow
def test_the_tradeoff_has_no_rows_without_the_group_for_a_pipeline_that_reads_it():
    assert set(fit(Spy()).tradeoff(bounds=[0.1])["group_aware"]) == {False, True}
    columns = make_column_transformer((OneHotEncoder(), ["colour", "sex"]), remainder="passthrough")
    with pytest.warns(UserWarning, match="no rows for group_aware=False"):
        assert set(fit(make_pipeline(columns, LogisticRegression())).tradeoff(bounds=[0.1])["group_aware"]) == {True}


def test_an_empty_row_of_arrow_columns_gets_no_decision():
    rows = later()[:2].reindex([0, 999, 1]).convert_dtypes(dtype_backend="pyarrow")
    assert shared()[1].predict(rows).isna().tolist() == [False, True, False]
