import pickle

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
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from lightning_fairmeta import FairBatchClassifier
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.fairbatch.helpers import biased

pytestmark = pytest.mark.filterwarnings("ignore:The .* on held-out rows stays")
X, Y, GROUPS, _ = (part.numpy() for part in biased(4000).tensors)
NEW_X, NEW_Y, NEW_GROUPS, _ = (part.numpy() for part in biased(20000, seed=1).tensors)
JUDGES = {
    "demographic_parity": fairlearn.demographic_parity_difference,
    "equal_opportunity": fairlearn.equal_opportunity_difference,
    "equalized_odds": fairlearn.equalized_odds_difference,
}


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
    groups = pd.DataFrame({"sex": np.where(GROUPS == 1, "m", "f"), "young": np.arange(4000) % 2 == 0})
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
        (FairBatchClassifier(LogisticRegression(), folds=1), GROUPS, "folds must be"),
    ],
)
def test_bad_input_is_refused(fair, groups, message):
    with pytest.raises(InputError, match=message):
        fair.fit(X, Y, groups=groups)
    with pytest.raises(NotFittedError):
        fair.predict(X)
