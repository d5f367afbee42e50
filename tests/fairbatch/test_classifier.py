import pickle
import threading

import fairlearn.metrics as fairlearn
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy.sparse import csr_matrix
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, StackingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from lightning_fairmeta import FairBatchClassifier
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.fairbatch.helpers import biased

pytestmark = pytest.mark.filterwarnings("ignore:The .* on held-out rows stays")
X, Y, GROUPS, _ = (part.numpy() for part in biased(4000).tensors)
NEW_X, NEW_Y, NEW_GROUPS, _ = (part.numpy() for part in biased(20000, seed=1).tensors)


def gap_among(*labels):
    """Return a judge like fairlearn's, which takes long on so many rows: the widest gap among some labels' rows."""

    def judge(targets, decided, sensitive_features):
        rows = pd.DataFrame({"target": targets, "decided": decided, "group": sensitive_features})
        parts = [rows[rows.target == label] for label in labels] or [rows]
        return max(np.ptp(part.groupby("group").decided.mean()) for part in parts)

    return judge


JUDGES = {"demographic_parity": gap_among(), "equal_opportunity": gap_among(1), "equalized_odds": gap_among(0, 1)}


@pytest.mark.parametrize(
    ("estimator", "criterion"),
    [
        (DecisionTreeClassifier(max_depth=5), "demographic_parity"),
        (LinearDiscriminantAnalysis(), "demographic_parity"),
        (LinearSVC(), "equal_opportunity"),
        (LogisticRegression(), "equalized_odds"),
    ],
    ids=str,
)
def test_the_gap_on_new_rows_closes_with_weights_and_with_resampling(estimator, criterion):
    plain, fair = clone(estimator).fit(X, Y), FairBatchClassifier(estimator, criterion).fit(X, Y, groups=GROUPS)
    before, after = (
        JUDGES[criterion](NEW_Y, model.predict(NEW_X), sensitive_features=NEW_GROUPS) for model in (plain, fair)
    )
    assert before > 0.15
    assert after < 0.06
    assert fair.score(NEW_X, NEW_Y) > 0.75
    assert hasattr(fair, "predict_proba") == hasattr(estimator, "predict_proba")
    assert not hasattr(estimator, "classes_")


def test_loss_parity_levels_the_losses():
    rng = np.random.default_rng(0)
    features, rare = rng.normal(size=(4000, 2)), rng.random(4000) < 0.1
    targets = np.where(rare, features[:, 1], features[:, 0]) + rng.normal(size=4000) / 2 > 0
    fair = FairBatchClassifier(LogisticRegression(), "loss_parity").fit(csr_matrix(features), targets, groups=rare)
    scores = fair.predict_proba(features)
    assert log_loss(targets[rare], scores[rare]) == pytest.approx(log_loss(targets[~rare], scores[~rare]), abs=0.03)


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_takes_frames_named_labels_and_intersections(routing):
    table = pd.DataFrame(X, columns=["skill", "proxy"], index=np.arange(4000)[::-1])
    labels = pd.Series(np.where(Y == 1, "hired", "refused"), index=table.index)
    groups = pd.DataFrame({"sex": np.where(GROUPS == 1, "m", "f"), "young": np.arange(4000) % 2 == 0}, table.index)
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["skill", "proxy"])), LogisticRegression())
    with sklearn.config_context(enable_metadata_routing=routing):
        fair = FairBatchClassifier(pipeline, positive="hired", max_rounds=6).fit(table, labels, groups=groups)
    decided = pickle.loads(pickle.dumps(fair)).predict(table)
    assert fair.classes_.tolist() == ["hired", "refused"]
    assert ("hired", ("f", True)) in fair.shares_
    assert fairlearn.equal_opportunity_difference(Y, decided == "hired", sensitive_features=groups) < 0.07


def test_a_grid_search_routes_the_groups():
    with sklearn.config_context(enable_metadata_routing=True):
        fair = FairBatchClassifier(LogisticRegression(), "demographic_parity").set_fit_request(groups=True)
        search = GridSearchCV(fair, {"estimator__C": [0.1, 1]}, cv=2).fit(X, Y, groups=GROUPS)
    assert JUDGES["demographic_parity"](Y, search.predict(X), sensitive_features=GROUPS) < 0.03


@pytest.mark.parametrize(
    ("estimator", "message"),
    [(DecisionTreeClassifier(), r"stays at 0\.[23].*memorises"), (DummyClassifier(), "the same decision")],
)
def test_an_estimator_that_memorises_or_is_constant_gets_a_warning(estimator, message):
    with pytest.warns(FairMetaWarning, match=message):
        FairBatchClassifier(estimator, "demographic_parity").fit(X, Y, groups=GROUPS)


@pytest.mark.parametrize(
    ("fair", "groups", "message"),
    [
        (FairBatchClassifier(LogisticRegression()), None, r"fit\(X, y, groups="),
        (FairBatchClassifier(LogisticRegression()), GROUPS[:9], "groups has 9 values.*4000 rows"),
        (FairBatchClassifier(LinearRegression()), GROUPS, "must be a classifier"),
        (FairBatchClassifier(LinearSVC(), "loss_parity"), GROUPS, "needs probabilities"),
        (FairBatchClassifier(LogisticRegression(), folds=0), GROUPS, "folds must be"),
    ],
)
def test_bad_input_is_refused(fair, groups, message):
    with pytest.raises(InputError, match=message):
        fair.fit(X, Y, groups=groups)
    with pytest.raises(NotFittedError):
        fair.predict(X)


def test_a_default_stack_is_fitted_with_weights():
    stack = StackingClassifier([("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(max_depth=3))])
    fair = FairBatchClassifier(stack, "demographic_parity", max_rounds=5, folds=1).fit(X, Y, groups=GROUPS)
    assert JUDGES["demographic_parity"](NEW_Y, fair.predict(NEW_X), sensitive_features=NEW_GROUPS) < 0.08
    assert fair.predict_proba(X).shape == (4000, 2)


@pytest.mark.parametrize("wrap", [lambda search: search, lambda search: make_pipeline(StandardScaler(), search)])
def test_a_search_chooses_as_it_would_alone(wrap):
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 60]}, cv=KFold(3, shuffle=True, random_state=0))
    fair = FairBatchClassifier(wrap(search), "demographic_parity", max_rounds=5).fit(X, Y, groups=GROUPS)
    found = fair.estimator_[-1] if hasattr(fair.estimator_, "steps") else fair.estimator_
    assert not hasattr(search, "best_params_")
    assert found.best_params_ == search.fit(X, Y).best_params_ == {"n_neighbors": 60}
    assert JUDGES["demographic_parity"](NEW_Y, fair.predict(NEW_X), sensitive_features=NEW_GROUPS) < 0.06


def test_an_estimator_with_folds_of_its_own_never_gets_a_row_twice():
    class Folding(LinearDiscriminantAnalysis):
        def __init__(self, cv=5):
            super().__init__()
            self.cv = cv

        def fit(self, X, y):
            assert len(np.unique(X, axis=0)) == len(X) > 500
            return super().fit(X, y)

    fair = FairBatchClassifier(Folding(), "demographic_parity").fit(X, Y, groups=GROUPS)
    assert JUDGES["demographic_parity"](NEW_Y, fair.predict(NEW_X), sensitive_features=NEW_GROUPS) < 0.06


def as_texts(features):
    return [f"skill{round(3 * skill)} {'he' if proxy > 0 else 'she'}".replace("-", "_") for skill, proxy in features]


@pytest.mark.parametrize(("criterion", "known"), [("demographic_parity", 3), ("equalized_odds", 1)])
def test_a_service_that_takes_texts_is_fitted_five_times_at_most_and_never_on_the_rows_that_judge_it(criterion, known):
    fits, asked = [], set()

    class Service:
        def fit(self, texts, answers):
            assert isinstance(texts, list) and isinstance(texts[0], str)
            fits.append(set(texts))
            self.model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, answers)

        def predict(self, texts):
            asked.update(texts)
            return self.model.predict(texts).tolist()

    texts, answers = (
        [f"{text} {'!' * (row // 64)} {'?' * (row % 64)}" for row, text in enumerate(as_texts(X))],
        np.where(Y == 1, "yes", "no").tolist(),
    )
    groups = [group if row % known == 0 else None for row, group in enumerate(GROUPS)]
    fair = FairBatchClassifier(Service(), criterion, positive="yes", folds=1, max_rounds=5).fit(
        texts, answers, groups=groups
    )
    assert 1 < len(fits) <= 5 and 1000 <= len(asked) < 1006 and asked.isdisjoint(set().union(*fits))
    before, after = (
        JUDGES[criterion](NEW_Y, np.array(model.predict(as_texts(NEW_X))) == "yes", sensitive_features=NEW_GROUPS)
        for model in (make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, answers), fair)
    )
    assert after < 0.6 * before


def test_an_answer_that_is_no_label_is_refused():
    class Chatty:
        def fit(self, texts, answers): ...

        def predict(self, texts):
            return ["Certainly!"] * len(texts)

    with pytest.raises(InputError, match="predict gave 'Certainly!', but the labels are 0, 1"):
        FairBatchClassifier(Chatty(), folds=1).fit(as_texts(X), Y, groups=GROUPS)


class WithGroups(FairBatchClassifier):
    """scikit-learn's checks know no groups, and use labels of any name and number."""

    def fit(self, X, y):
        groups = np.random.default_rng(0).permutation(X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))) % 2
        return super().fit(X, y, groups=groups)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([WithGroups(LogisticRegression(), "equalized_odds", max_rounds=2, folds=2)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_its_tags_are_those_of_the_estimator():
    trees, linear = (
        get_tags(FairBatchClassifier(own)).input_tags for own in (HistGradientBoostingClassifier(), LinearSVC())
    )
    assert (trees.allow_nan, trees.sparse, linear.allow_nan, linear.sparse) == (True, False, False, True)


def test_a_cell_of_one_row_is_judged_too_and_a_gap_that_stays_is_said():
    groups = GROUPS.copy()
    groups[np.r_[np.flatnonzero(Y == 0)[:30], np.flatnonzero(Y == 1)[X[Y == 1, 0].argmin()]]] = 2
    with pytest.warns(FairMetaWarning, match="stays at 0.*merge very small groups"):
        assert FairBatchClassifier(LogisticRegression(), folds=1, max_rounds=5).fit(X, Y, groups=groups).gap_ > 0.5


def test_an_estimator_that_cannot_be_copied_is_refused_with_a_way_out():
    service = type("Service", (), {"fit": print, "predict": print})()
    service.lock = threading.Lock()
    with pytest.raises(InputError, match="deep copy.*inside fit"):
        FairBatchClassifier(service, folds=1).fit(X, Y, groups=GROUPS)
