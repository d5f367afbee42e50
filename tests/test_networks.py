"""PDFM with networks of the user's."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_fairmeta import PDFM, Episodes, EpisodicDataModule, Rows
from tests.helpers import assert_same_state, datamodule, random_episodes, trainer


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 8).requires_grad_(False)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.unused = nn.Linear(8, 3)

    def forward(self, features):
        return self.head(self.attention(self.frozen(features).unflatten(1, (2, 4))).flatten(1))[:, 0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, features):
        return self.head(self.cell(features.unsqueeze(-1))[0][:, -1])


class Branching(nn.Linear):
    def forward(self, features):
        return super().forward(features if features.sum() > -1e9 else -features)


def moved(network):
    before, model, data = copy.deepcopy(network.state_dict()), PDFM(network, inner_steps=2), datamodule()
    trainer().fit(model, data)
    assert 0 <= trainer().test(model, data, verbose=False)[0]["test/accuracy"] <= 1
    return {name for name, value in network.state_dict().items() if not value.equal(before[name])}


def test_with_dropout_attention_a_frozen_layer_and_an_unused_head_only_live_weights_move():
    network = Mixed()
    assert moved(network) == {name for name, _ in network.named_parameters() if name.startswith(("attention", "head"))}
    assert all(module.training for module in network.modules())


def test_shared_weights_stay_shared():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    network = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first, nn.Linear(5, 1))
    assert moved(network) == set(network.state_dict())
    assert second.weight is first.weight


def test_a_recurrent_network_trains():
    network = Recurrent()
    assert moved(network) == set(network.state_dict())


def test_a_network_that_vmap_refuses_gives_the_same_weights_with_a_notice():
    branching, plain = Branching(5, 1), nn.Linear(5, 1)
    plain.load_state_dict(branching.state_dict())
    with pytest.warns(UserWarning, match="one at a time"):
        moved(branching)
    moved(plain)
    assert_same_state(branching, plain, 1e-6)


def test_with_batchnorm_a_score_depends_on_no_other_row_and_no_other_task():
    model = PDFM(
        nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1)), num_groups=2, inner_lr=0.1
    )
    trainer().fit(model, iter([random_episodes() for _ in range(4)]))
    task, other = random_episodes(tasks=1), random_episodes(tasks=1)
    alone = Episodes(task.support, Rows(*(part[:, :1] for part in task.query)))
    task.query.features[0, 1] = 1e4
    other.support.features.mul_(10)

    def first_score(*batches):
        return trainer().predict(model, iter(batches))[-1]["score"][0]

    assert first_score(task) == pytest.approx(first_score(alone), abs=1e-6)
    assert first_score(other, task) == first_score(task)


def test_batchnorm_without_stored_statistics_is_refused():
    network = nn.Sequential(nn.BatchNorm1d(5, track_running_stats=False), nn.Linear(5, 1))
    with pytest.raises(ValueError, match="'0' has track_running_stats=False"):
        moved(network)


def test_a_convolutional_network_learns_images_from_a_meta_dataset(learn2learn):
    targets, groups = torch.randint(2, (2, 360))
    images = torch.randn(360, 1, 6, 6) * 0.5
    images[targets == 1, :, 2:4, 2:4] += 2
    dataset = learn2learn.data.MetaDataset(TensorDataset(images, targets))
    data = EpisodicDataModule.from_dataset(
        dataset, tasks=torch.arange(360) % 6, targets=targets, groups=groups, shots=4, tasks_per_batch=2
    )
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 1))
    model, run = PDFM(network, inner_steps=1, meta_lr=0.03), trainer(max_steps=40)
    run.fit(model, data)
    assert run.test(model, data)[0]["test/accuracy"] > 0.9
    predicted = pd.concat(run.predict(model, data))
    assert (predicted["index"] % 6).tolist() == predicted["task"].tolist()
