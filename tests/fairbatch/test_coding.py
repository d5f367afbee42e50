"""Labels and groups are read as an audit reads them, by every way into FairBatch."""

import fairlearn.metrics as fairlearn
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader

from lightning_fairmeta import FairBatch, FairBatchClassifier, FairBatchSampler
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.fairbatch.helpers import Logistic, biased, loader, trainer

DATA = biased(256)
X, Y, GROUPS, NUMBERS = (part.numpy() for part in DATA.tensors)
UNKNOWN = NUMBERS % 8 == 7
TIDY_LABELS = np.array(["no", "yes"])[Y]
TIDY_GROUPS = np.where(UNKNOWN, None, np.array(["f", "m"])[GROUPS])
# The first row of each label is spelled so that sorting these spellings would put yes first.
UNTIDY_LABELS = np.where(NUMBERS < 128, np.array(["no ", "Yes"])[Y], TIDY_LABELS)
UNTIDY_GROUPS = np.where(
    UNKNOWN,
    np.array(["NA", "Unknown", None])[NUMBERS % 3],
    np.array([["F", "f"], ["M", "m "]])[GROUPS, NUMBERS % 2],
)


def shares_of(targets, groups, **options):
    """Return the data's own shares, from which the published rule starts."""
    return FairBatchSampler(targets, groups, 4, rule="published", **options).shares


def test_the_callback_trains_and_validates_alike_on_any_spelling():
    def fit(labels, groups, val_groups):
        module = Logistic()
        module.validation_step = lambda batch, batch_idx: None
        fair = FairBatch(labels, groups, positive="YES", val_groups=val_groups, val_targets=labels, max_gap=0.9)
        run = trainer(fair)
        run.fit(module, loader(DATA), DataLoader(DATA, 128))
        return module, {key: float(value) for key, value in run.callback_metrics.items() if "/val/" in key}

    tidy, expected = fit(TIDY_LABELS, TIDY_GROUPS, TIDY_GROUPS)
    untidy, logged = fit(UNTIDY_LABELS, UNTIDY_GROUPS, [group and group.swapcase() for group in UNTIDY_GROUPS])
    assert untidy.seen == tidy.seen
    assert logged == expected
    decided = (tidy(DATA.tensors[0]) > 0).numpy()
    gap = fairlearn.demographic_parity_difference(Y[~UNKNOWN], decided[~UNKNOWN], sensitive_features=GROUPS[~UNKNOWN])
    assert logged["fairbatch/val/parity_gap"] == pytest.approx(gap)
    assert logged["fairbatch/val/fair_accuracy"] == pytest.approx(np.mean(decided == Y))


@pytest.mark.parametrize("beside", [lambda groups: groups, lambda groups: {"sex": groups, "old": NUMBERS % 3 == 0}])
def test_the_sampler_deals_alike_and_says_what_has_no_group(beside):
    tidy = FairBatchSampler(TIDY_LABELS, beside(TIDY_GROUPS), 32, positive="yes")
    with pytest.warns(FairMetaWarning, match="'NA' in groups"):
        untidy = FairBatchSampler(UNTIDY_LABELS, beside(UNTIDY_GROUPS), 32, positive="yes")
    assert list(untidy.shares.values()) == list(tidy.shares.values())
    assert list(untidy) == list(tidy)


@pytest.mark.parametrize("criterion", ["demographic_parity", "loss_parity"])
def test_the_classifier_fits_alike_on_any_spelling(criterion):
    def fit(labels, groups):
        return FairBatchClassifier(LogisticRegression(), criterion, positive="yes", max_rounds=3).fit(X, labels, groups)

    tidy = fit(TIDY_LABELS, TIDY_GROUPS)
    untidy = fit(np.where(NUMBERS < 128, TIDY_LABELS, np.char.upper(TIDY_LABELS)), UNTIDY_GROUPS)
    assert untidy.gap_ == tidy.gap_
    np.testing.assert_array_equal(untidy.predict_proba(X), tidy.predict_proba(X))


def test_a_state_loads_where_the_groups_are_spelled_otherwise():
    saved = FairBatchSampler(Y, TIDY_GROUPS, 32, seed=1)
    resumed = FairBatchSampler(Y, UNTIDY_GROUPS, 32, seed=2)
    resumed.load_state_dict(saved.state_dict())
    assert list(resumed) == list(saved)


def test_a_class_may_be_spelled_like_a_missing_label_if_classes_names_it():
    assert ("NA", 0) in shares_of(["NA", "EU"] * 2, [0, 0, 1, 1], positive="EU", classes=["NA", "EU"])


def test_a_code_that_may_mean_no_group_is_questioned():
    with pytest.warns(FairMetaWarning, match="counts as a group in groups"):
        assert (1, -1) in shares_of([0, 1] * 3, [0, 0, 1, 1, -1, -1])


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "", " n/a", "Prefer not to say"])
def test_every_spelling_of_an_unknown_group_is_none(missing):
    assert list(shares_of([0, 1] * 3, ["m", "m", "f", "f", missing, missing]))[-3:] == [(1, "f"), (0, None), (1, None)]


SEX, AGE = ["f", "f", "m", "m", "f"], [1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    "groups",
    [
        pd.DataFrame({"sex": SEX, "age": AGE}),
        {"sex": SEX, "age": torch.tensor(AGE)},
        list(zip(SEX, AGE, strict=True)),
        [SEX, np.array(AGE)],
    ],
)
def test_several_attributes_give_their_intersections(groups):
    shares = shares_of(torch.tensor([[0.0], [1], [0], [1], [1]]), groups)
    cells = [(0, ("f", 1)), (0, ("m", 1)), (1, ("f", 1)), (1, ("f", 2)), (1, ("m", 2))]
    assert list(shares.items()) == [(cell, 0.2) for cell in cells]


@pytest.mark.parametrize(
    ("targets", "groups", "options", "message"),
    [
        (["n", "y"], "ab", {}, "groups='ab' is no sequence"),
        (["n", "y"], [0, 1], {}, "'n', 'y'. Say which is the favourable"),
        (["n", "y"], [0, 1], {"positive": "x"}, "positive='x' never occurs"),
        ([0, 1, 1], [0, 1], {}, "targets has 3 values and groups has 2"),
        ([0, 1, 1], [0, np.nan, np.nan], {}, "groups holds only 0"),
        (pd.Series([0, None, 1], dtype="Int64"), [0, 1, 1], {}, "targets has 1 missing"),
        ([0, 1], pd.Series(["a", None], dtype="string"), {}, "groups holds only 'a'"),
        (["n", "y", "?"], [0, 1, 1], {"positive": "y"}, "'\\?', which means that a label is missing"),
        ([0, "1"], [0, 1], {}, "mixes types"),
        ([1, 1], [0, 1], {}, "needs two classes"),
        ([0, 1], ["a", "a"], {}, "at least two groups"),
        ([0.1, 0.2, 0.3], [0, 1, 1], {}, "classifiers only"),
        (np.eye(3), [0, 1, 1], {}, "one-hot"),
        ([0, 1, 2] * 2, [0, 1] * 3, {}, "about one favourable label"),
        ([0, 0, 1], ["a", "b", "a"], {}, r"\(1, 'b'\) are empty, which leaves"),
    ],
)
def test_columns_without_a_meaning_are_refused(targets, groups, options, message):
    with pytest.raises(InputError, match=message):
        shares_of(targets, groups, **options)
