"""The decision that is deployed, in steering and in every logged figure."""

import numpy as np
import pytest
import torch
from scipy.special import logit
from torch import nn
from torch.utils.data import DataLoader

from lightning_fairmeta import FairBatch
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.fairbatch.helpers import Logistic, Table, Validated, biased, held_out_gaps, loader, trainer


def rare(rows, seed):
    """About 7% are positive, and hardly anybody's risk is above a half."""
    features, _, groups, numbers = biased(rows, seed).tensors
    risks = torch.sigmoid(0.7 * features[:, 0] + 0.4 * features[:, 1] - 3)
    return Table(features, torch.bernoulli(risks, generator=torch.Generator().manual_seed(9)).long(), groups, numbers)


class Settling(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6)]


DATA, NEW = rare(8192, 0), rare(8000, 1)


@pytest.mark.parametrize("lever", ["sampling", "weights"])
@pytest.mark.parametrize("decision", [{"threshold": 0.07}, {"capacity": 0.3}], ids=str)
def test_the_gap_of_the_deployed_decision_closes_and_is_the_one_logged(decision, lever):
    module = Settling(lr=0.02)
    nn.init.constant_(module.network.bias, -2.5)
    run = trainer(FairBatch(1, 2, "demographic_parity", lever=lever, **decision), epochs=6)
    run.fit(module, loader(DATA, batch_size=256))
    steered = dict(run.callback_metrics)
    (figures,) = run.test(module, DataLoader(NEW, 2000), verbose=False)
    cutoff = logit(0.07) if "threshold" in decision else module(NEW.tensors[0]).quantile(0.7)
    expected = held_out_gaps(module, NEW, cutoff)
    unsteered = held_out_gaps(lambda features: features @ torch.tensor([0.7, 0.4]) - 3, NEW, logit(0.07))
    assert expected["demographic_parity"] < unsteered["demographic_parity"] / 3
    assert figures["fairbatch/test/parity_gap"] == pytest.approx(expected["demographic_parity"], abs=1e-6)
    assert figures["fairbatch/test/opportunity_gap"] == pytest.approx(expected["equal_opportunity"], abs=1e-6)
    assert figures["fairbatch/test/accuracy"] == pytest.approx(expected["accuracy"], abs=1e-6)
    assert steered["fairbatch/positive_rate"] == pytest.approx(figures["fairbatch/test/positive_rate"], abs=0.1)


def test_where_nearly_nobody_passes_a_half_no_gap_is_logged_and_the_threshold_is_named():
    module, run = Validated(lr=0.1), trainer(FairBatch(1, 2, val_groups=2))
    with pytest.warns(FairMetaWarning, match="give threshold= or capacity="):
        run.fit(module, loader(DATA, batch_size=256), DataLoader(NEW, 2000))
    gaps = [f"fairbatch/{split}{name}_gap" for split in ("", "val/") for name in ("parity", "opportunity", "odds")]
    assert np.isnan([run.callback_metrics[key] for key in gaps]).all()


def test_a_test_never_takes_the_groups_of_other_rows():
    run = trainer(FairBatch(NEW.tensors[1], NEW.tensors[2], val_groups=NEW.tensors[2]))
    with pytest.warns(FairMetaWarning, match="does not know the test rows' groups"):
        assert run.test(Validated(), DataLoader(rare(8000, 2), 2000), verbose=False) == [{}]


def test_labels_in_words_follow_the_numbers_in_the_batches():
    data = biased(2048)
    words = np.array(["denied", "approved"])[data.tensors[1]]
    options = {"criterion": "demographic_parity", "positive": "approved"}
    with pytest.raises(InputError, match="Give the batches' order as classes="):
        trainer(FairBatch(words, data.tensors[2], **options)).fit(Logistic(), loader(data))
    module, fair = Settling(), FairBatch(words, data.tensors[2], classes=["denied", "approved"], **options)
    trainer(fair, epochs=6).fit(module, loader(data, batch_size=64))
    assert held_out_gaps(module)["demographic_parity"] < 0.08


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 7}, "above 0 and below 1"),
        ({"capacity": 0}, "above 0 and below 1"),
        ({"threshold": 0.1, "capacity": 0.1}, "Leave one of the two out"),
        ({"threshold": [0.1, 0.2]}, "has 2 values, but each row has 1"),
        ({"lever": "loss"}, "lever='loss' is not known"),
        ({"lever": "weights", "rule": "published"}, "chooses the rows itself"),
    ],
)
def test_bad_decisions_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        trainer(FairBatch(1, 2, **options)).fit(Logistic(), loader(DATA))
