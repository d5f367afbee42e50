"""N-way episodes from a data set of many classes."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fairmeta import PDFM, Episodes, EpisodicDataModule, MaskedMAML, Rows, compare
from tests.helpers import trainer
from tests.label_types.helpers import quiet

CLASSES, EACH = 60, 40


def images():
    """Each class is a pattern under noise. Half of the classes are mostly of one group, which shows as brightness."""
    generator = torch.Generator().manual_seed(0)
    classes = torch.arange(CLASSES).repeat_interleave(EACH)
    groups = (torch.rand(len(classes), generator=generator) < 0.1 + 0.8 * (classes % 2)).long()
    pictures = torch.randn(CLASSES, 1, 8, 8, generator=generator)[classes] + groups[:, None, None, None]
    return pictures + 0.7 * torch.randn(pictures.shape, generator=generator), classes, groups


def episodes(**options):
    pictures, classes, groups = images()
    options = {"ways": 5, "shots": 3, "tasks_per_batch": 4, "draws": 1} | options
    return EpisodicDataModule.from_dataset(TensorDataset(pictures), targets=classes, groups=groups, **options)


def network():
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5))


def test_an_episode_has_k_rows_of_n_classes_and_the_splits_share_no_class():
    (data := episodes()).setup()
    pictures, classes, groups = images()
    seen = {}
    for split, loader in (
        ("train", data.train_dataloader()),
        ("val", data.val_dataloader()),
        ("test", data.test_dataloader()),
    ):
        seen[split] = set()
        for _, batch in zip(range(8), loader, strict=False):
            for task in range(len(batch.support.mask)):
                support, query = (Rows(*(part[task][rows.mask[task]] for part in rows)) for rows in batch)
                ours, theirs = (
                    torch.cdist(rows.features.flatten(1), pictures.flatten(1)).argmin(1) for rows in (support, query)
                )
                assert support.targets.long().bincount().tolist() == [3] * 5
                assert not {*ours.tolist()} & {*theirs.tolist()}
                assert groups[theirs].equal(query.groups)
                pairs = {
                    *zip(
                        classes[[*ours, *theirs],].tolist(),
                        torch.cat([support.targets, query.targets]).tolist(),
                        strict=True,
                    )
                }
                assert len(pairs) == len(dict(pairs)) == 5
                seen[split] |= dict(pairs).keys()
    assert sum(map(len, seen.values())) == len(set().union(*seen.values()))


@quiet
@pytest.mark.slow
def test_a_convolutional_network_learns_unseen_classes_and_the_constraint_lowers_its_covariance():
    def tested(method, **options):
        torch.manual_seed(0)
        model, run = (
            method(network(), inner_steps=3, inner_lr=0.05, **options),
            trainer(max_steps=150, limit_val_batches=0),
        )
        run.fit(model, data := episodes())
        return run.test(model, data, verbose=False)[0]

    free, fair = tested(MaskedMAML), tested(PDFM)
    print(free, fair)
    assert free["test/accuracy"] > 0.8 and fair["test/accuracy"] > 0.6
    assert fair["test/dbc"] < 0.6 * free["test/dbc"]


@quiet
def test_a_model_is_not_tested_on_classes_that_it_learned_from():
    (run := trainer(max_steps=1, limit_val_batches=0)).fit(model := PDFM(network(), inner_steps=1), episodes())
    with pytest.raises(ValueError, match="learned from the test tasks"):
        run.test(model, episodes(seed=1))


def test_too_few_classes_and_a_comparison_are_refused():
    with pytest.raises(ValueError, match="Too few classes"):
        episodes(ways=25)
    with pytest.raises(ValueError, match="N-way episodes share items"):
        compare(episodes())


def test_a_task_set_of_learn2learn_is_a_source_of_episodes(learn2learn):
    dataset, steps = learn2learn.data.MetaDataset(TensorDataset(*images())), learn2learn.data.transforms
    transforms = [
        steps.NWays(dataset, 5),
        steps.KShots(dataset, 7),
        steps.LoadData(dataset),
        steps.RemapLabels(dataset),
    ]
    tasks = learn2learn.data.TaskDataset(dataset, transforms, num_tasks=40)
    loader = DataLoader(tasks, batch_size=4, collate_fn=partial(Episodes.collate, shots=3))
    assert [rows.features.shape[:2] for rows in next(iter(loader))] == [(4, 15), (4, 20)]
    model, run = PDFM(network(), num_groups=2, num_classes=5, inner_steps=3, inner_lr=0.05), trainer(max_steps=10)
    run.fit(model, loader)
    assert run.test(model, loader, verbose=False)[0]["test/accuracy"] > 0.5
