"""Meta-learning on the output of a frozen encoder."""

import copy
import os
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from pytorch_lightning import seed_everything
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta import PDFM, DecisionPDFM, EpisodicDataModule, Rows, load
from lightning_fairmeta.data import dataset
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.items import item_hash
from lightning_fairmeta.methods.catalogue import METHODS
from tests.helpers import assert_same_state, datamodule, trainer, two_processes


def texts(count, seed=0):
    """Tokens of any length. The first gives the group away, and the second the label, mostly."""
    rng = np.random.default_rng(seed)
    items = []
    for row in range(count):
        group = int(rng.integers(2))
        label = int(rng.random() < 0.35 + 0.3 * group)
        tokens = [1 + group, 3 + (label ^ (rng.random() < 0.1)), *rng.integers(5, 30, rng.integers(6)).tolist()]
        words = {"label": ["no", "yes"][label], "sex": "fm"[group], "site": row % 6}
        items.append(words | {"input_ids": tokens, "attention_mask": [1] * len(tokens)})
    return items


class Words(nn.Module):
    """Notes how many items it has encoded, in a file that all processes share."""

    def __init__(self, seed=0):
        super().__init__()
        self.embedding = nn.Embedding(30, 8, _weight=torch.randn(30, 8, generator=torch.Generator().manual_seed(seed)))
        self.dropout = nn.Dropout(0.5)

    def forward(self, input_ids, attention_mask):
        with Path("encoded.txt").open("a") as file:
            print(len(input_ids), file=file)
        return self.dropout((self.embedding(input_ids) * attention_mask[..., None]).sum(1))


def encoded_count():
    return sum(map(int, Path("encoded.txt").read_text().split()))


def by_hand(items):
    return torch.stack([Words().embedding.weight.detach()[item["input_ids"]].sum(0) for item in items])


def padding(items):
    return {key: pad_sequence([torch.tensor(item[key]) for item in items], batch_first=True) for key in items[0]}


ITEMS, NEW = texts(600), [item | {"site": "new"} for item in texts(300, seed=1)]
OPTIONS = {"positive": "yes", "val_tasks": 1, "test_tasks": 1, "draws": 1}


def raw(**options):
    return EpisodicDataModule.from_dataset(ITEMS, "site", "label", "sex", **OPTIONS | options)


def beforehand(**options):
    columns = ([item[key] for item in ITEMS] for key in ("site", "label", "sex"))
    return EpisodicDataModule.from_dataset(by_hand(ITEMS), *columns, **OPTIONS | options)


def fitted(method, data, make=trainer, **arguments):
    seed_everything(0, verbose=False)
    (run := make()).fit(model := method(**arguments), data)
    return model, run


def as_rows(items, features):
    labels = torch.tensor([item["label"] == "yes" for item in items]).float()
    return Rows(features, labels, torch.tensor([item["sex"] == "m" for item in items]).long())


@pytest.mark.parametrize("name", METHODS)
def test_each_item_is_encoded_once_and_the_weights_are_those_of_a_fit_on_embeddings(name):
    data = raw()
    model, run = fitted(METHODS[name], data, encoder=Words())
    expected, other = fitted(METHODS[name], beforehand())
    assert_same_state(model.network, expected.network, 1e-4)
    assert run.test(model, data, verbose=False)[0]["test/loss"] == pytest.approx(
        other.test(expected, beforehand(), verbose=False)[0]["test/loss"], abs=1e-3
    )
    assert encoded_count() == len(ITEMS)
    assert not any("embedding" in key for key in model.state_dict())


def test_two_processes_share_the_encoding():
    model, _ = fitted(PDFM, raw(tasks_per_batch=4), two_processes, encoder=Words())
    assert encoded_count() == len(ITEMS)
    expected, _ = fitted(PDFM, beforehand())
    assert_same_state(model, expected, 1e-4)
    assert model.adapt(NEW[:20]).predict(NEW).notna().all()


def test_embeddings_that_do_not_fit_into_memory_stay_on_disk(monkeypatch):
    monkeypatch.setattr(dataset, "MOST_VALUES_IN_MEMORY", 100)
    model, _ = fitted(PDFM, data := raw(), encoder=Words())
    assert isinstance(data.dataset.embeddings(model.schema.embedder), np.memmap)
    assert_same_state(model, fitted(PDFM, beforehand())[0], 1e-4)


def test_a_new_task_a_checkpoint_and_a_saved_model_take_raw_items():
    model, run = fitted(
        DecisionPDFM, raw(features=["input_ids", "attention_mask"], collate_fn=padding), encoder=Words()
    )
    expected, _ = fitted(DecisionPDFM, beforehand())
    wanted = expected.adapt(as_rows(NEW[:20], by_hand(NEW[:20])), as_rows(NEW[20:200], by_hand(NEW[20:200])))
    run.save_checkpoint("last.ckpt")
    restored = DecisionPDFM.load_from_checkpoint("last.ckpt", encoder=Words())
    unlabelled = [{key: value for key, value in item.items() if key != "label"} for item in NEW[20:200]]
    restored.adapt(NEW[:20], unlabelled).save("site")
    by_rows = model.adapt(as_rows(NEW[:20], NEW[:20]), as_rows(NEW[20:200], NEW[20:200]))
    bare = [{key: item[key] for key in ("input_ids", "attention_mask")} for item in NEW[200:]]
    for site in (load("site", encoder=Words()), by_rows):
        np.testing.assert_allclose(site.predict_proba(bare), wanted.predict_proba(by_hand(NEW[200:])), atol=1e-3)
        assert set(site.predict(bare)) == {"no", "yes"}
    assert by_rows.evaluate(NEW[200:]).gap == wanted.evaluate(as_rows(NEW[200:], by_hand(NEW[200:]))).gap
    for refused, message in [
        (lambda: load("site"), "Hand it back with encoder="),
        (lambda: load("site", encoder=Words(seed=1)), "other weights"),
        (lambda: DecisionPDFM.load_from_checkpoint("last.ckpt"), "Hand it back with encoder="),
        (lambda: DecisionPDFM.load_from_checkpoint("last.ckpt", encoder=Words(seed=1)), "other weights"),
        (lambda: model.adapt(bare), "needs each item's label.*'label'"),
        (lambda: by_rows.predict(bare[0]), "Give a list of them"),
        (lambda: by_rows.predict([{"input_ids": [1]}]), "'input_ids', 'attention_mask', but this item has"),
    ]:
        with pytest.raises(InputError, match=message):
            refused()


@pytest.fixture
def on_words():
    return fitted(DecisionPDFM, raw(), encoder=Words())[0]


def test_items_of_other_tasks_are_refused_and_those_of_training_are_no_evidence(on_words):
    with pytest.raises(InputError, match="rows are of 6 tasks"):
        on_words.adapt(unlabelled=ITEMS)
    site = on_words.adapt(NEW[:20], as_rows(NEW[20:200], NEW[20:200]))
    elsewhere = [item | {"site": "elsewhere"} for item in NEW[200:]]
    with pytest.raises(InputError, match="'elsewhere'"):
        site.predict(elsewhere)
    assert site.predict(elsewhere, check=False).equals(site.predict(NEW[200:]))
    assert "maybe_training_rows" in " ".join(on_words.adapt().audit(ITEMS).tasks["caution_codes"].astype(str))
    assert "training_rows" not in " ".join(site.audit(NEW[200:]).tasks["caution_codes"].astype(str))


def test_items_that_were_adapted_on_are_recognised_though_the_encoder_rounds_by_the_batch():
    class Rounding(Words):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask) + 1e-6 * len(input_ids)

    site = fitted(DecisionPDFM, raw(), encoder=Rounding())[0].adapt(NEW[:20], NEW[20:150])
    assert "in_sample" in str(site.audit(NEW[:200]).tasks["caution_codes"].item())
    assert "in_sample" not in str(site.audit(NEW[150:]).tasks["caution_codes"].item())


def test_predicting_loads_each_item_once(on_words):
    loaded = []

    class Noting(list):
        def __getitem__(self, place):
            loaded.append(place)
            return super().__getitem__(place)

    bare = Noting({key: item[key] for key in ("input_ids", "attention_mask")} for item in NEW[:50])
    on_words.adapt().predict(bare)
    assert [loaded.count(place) for place in range(1, 50)] == [1] * 49


def test_an_item_is_known_by_its_content_in_any_form():
    assert item_hash({"ids": [1, 2]}) == item_hash({"ids": torch.tensor([1, 2])}) != item_hash({"ids": [2, 1]})
    sound, other = np.zeros((2, 5000))
    other[2500] = 1
    kinds = [[[1, 2], [3]], [[1], [2, 3]], "a text", {"sound": {"array": sound}}, {"sound": {"array": other}}]
    assert list(map(item_hash, kinds)) == list(map(item_hash, copy.deepcopy(kinds)))
    assert len(set(map(item_hash, kinds))) == len(kinds)


def test_a_slice_of_a_data_set_and_rows_without_labels_are_read_as_items_are(on_words):
    def columns(items):
        return {key: [item[key] for item in items] for key in items[0]}

    wanted = on_words.adapt(NEW[:20], NEW[20:200]).predict_proba(NEW[200:])
    codes = [on_words.schema.group_names.index(item["sex"]) for item in NEW[20:200]]
    for unlabelled in (columns(NEW[20:200]), Rows(NEW[20:200], None, codes)):
        assert on_words.adapt(columns(NEW[:20]), unlabelled).predict_proba(columns(NEW[200:])).equals(wanted)
    with pytest.raises(InputError, match="groups of Rows must be numbers, but hold 'f', 'm'"):
        Rows(NEW[:2], [0, 1], ["f", "m"])


def test_a_mask_that_features_leaves_out_still_hides_the_padding():
    def padded(values):
        return values + [0] * (8 - len(values))

    items = [item | {key: padded(item[key]) for key in ("input_ids", "attention_mask")} for item in ITEMS]
    data = EpisodicDataModule.from_dataset(items, "site", "label", "sex", features="input_ids", **OPTIONS)
    assert_same_state(fitted(PDFM, data, encoder=Words())[0], fitted(PDFM, beforehand())[0], 1e-4)


def test_a_collator_that_does_more_than_pad_must_be_handed_back():
    def tokenising(items):
        return padding([{"input_ids": item["text"], "attention_mask": [1] * len(item["text"])} for item in items])

    def as_text(items):
        return [{"text": item["input_ids"], "label": item["label"], "sex": item["sex"]} for item in items]

    sites = [item["site"] for item in ITEMS]
    data = EpisodicDataModule.from_dataset(as_text(ITEMS), sites, "label", "sex", collate_fn=tokenising, **OPTIONS)
    model, _ = fitted(PDFM, data, encoder=Words())
    assert_same_state(model, fitted(PDFM, beforehand())[0], 1e-4)
    site = model.adapt(as_text(NEW[:20]))
    site.save("site")
    with pytest.raises(InputError, match="a collate_fn prepared the items"):
        load("site", encoder=Words()).predict(as_text(NEW))
    loaded = load("site", encoder=Words(), collate_fn=tokenising)
    assert loaded.predict_proba(as_text(NEW)).equals(site.predict_proba(as_text(NEW)))


def test_images_with_normalising_layers_are_encoded_in_evaluation_mode():
    encoder = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1))
    images = torch.randn(600, 1, 5, 5)
    columns = [[item[key] for item in ITEMS] for key in ("site", "label", "sex")]
    embeddings = copy.deepcopy(encoder).eval()(images).flatten(1).detach()
    model, _ = fitted(PDFM, EpisodicDataModule.from_dataset(images, *columns, **OPTIONS), encoder=encoder)
    expected, _ = fitted(PDFM, EpisodicDataModule.from_dataset(embeddings, *columns, **OPTIONS))
    assert_same_state(model, expected, 1e-4)
    np.testing.assert_allclose(
        model.adapt().predict_proba(images), expected.adapt().predict_proba(embeddings), atol=1e-4
    )


class Tokens(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens).sum(1)


def padded_tokens():
    items = [item | {"input_ids": item["input_ids"][:2]} for item in ITEMS]
    return EpisodicDataModule.from_dataset(items, "site", "label", "sex", features="input_ids", **OPTIONS)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (lambda: PDFM(Tokens(30, 1)), raw, "its first is not all its features"),
        (lambda: PDFM(Tokens(30, 1)), lambda: raw(features=["input_ids", "attention_mask"]), "needs a method with an"),
        (lambda: PDFM(encoder=Words()), lambda: raw(features=["input_ids", "label"]), "'label', which is the label"),
        (lambda: PDFM(encoder=Words()), lambda: raw(features=["ids"]), "The features are an item's 'ids'"),
        (lambda: PDFM(encoder=Words()), datamodule, "takes the items of a data set"),
        (lambda: PDFM(encoder=nn.Embedding(30, 4)), padded_tokens, r"gave shape \(64, 2, 4\)"),
        (lambda: PDFM(encoder=nn.Linear(2, 4)), padded_tokens, "failed on a batch of 'input_ids' as torch.int64"),
        (lambda: PDFM(encoder=by_hand), raw, "encoder must be a torch.nn.Module"),
        (lambda: DecisionPDFM(network=Tokens(30, 1)), padded_tokens, "token IDs or pixels.*no Linear layer.*encoder="),
    ],
)
def test_features_that_would_mislead_are_refused(model, data, message):
    with pytest.raises(InputError, match=message):
        trainer().fit(model(), data())


def with_head(body):
    torch.manual_seed(0)
    return nn.Sequential(body, nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 1))


def test_on_token_ids_a_network_with_a_frozen_body_decides_as_with_the_body_run_beforehand():
    body = Tokens(30, 8).requires_grad_(False)
    tokens, new_tokens = (
        torch.cat([torch.tensor([item["input_ids"][:2] for item in items]), torch.randint(5, 30, (len(items), 2))], 1)
        for items in (ITEMS, NEW)
    )
    columns = [[item[key] for item in ITEMS] for key in ("site", "label", "sex")]
    data, embedded = (EpisodicDataModule.from_dataset(own, *columns, **OPTIONS) for own in (tokens, body(tokens)))
    model, run = fitted(DecisionPDFM, data, network=with_head(body))
    expected, other = fitted(DecisionPDFM, embedded, network=with_head(nn.Identity()))
    # Consistency looks for neighbours among the inputs.
    assert run.test(model, data, verbose=False)[0] == pytest.approx(
        other.test(expected, embedded, verbose=False)[0] | {"test/cons": ANY}, abs=1e-3
    )

    def adapted(method, features):
        return method.adapt(as_rows(NEW[:20], features[:20]), as_rows(NEW[20:], features[20:]))

    run.save_checkpoint("last.ckpt")
    adapted(DecisionPDFM.load_from_checkpoint("last.ckpt", network=with_head(body)), new_tokens).save("site")
    wanted = adapted(expected, body(new_tokens)).predict_proba(body(new_tokens))
    np.testing.assert_allclose(load("site", network=with_head(body)).predict_proba(new_tokens), wanted, atol=1e-3)
    assert model.multipliers.abs().max() > 0.1, "the correction must be at work"
    with pytest.raises(InputError, match="trade-off cannot be drawn from tokens"):
        model.tradeoff()


def images(count):
    """The group is the direction of some stripes, whose phase is random. So no pixel's mean differs by group."""
    groups = torch.randint(2, (count,))
    skill = torch.randn(count)
    targets = (skill + 1.5 * groups - 0.75 + 0.3 * torch.randn(count) > 0).long()
    stripes = torch.cos(torch.arange(8) * 1.5 + 6.3 * torch.rand(count, 1))[:, None].expand(-1, 8, -1)
    pictures = stripes.where(groups[:, None, None] == 1, stripes.mT) + 0.3 * torch.randn(count, 8, 8)
    return Rows(torch.stack([pictures, skill[:, None, None].expand(-1, 8, 8)], 1), targets.float(), groups)


def test_on_pixels_a_network_that_learns_from_scratch_closes_the_gap_and_resumes():
    def build():
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)
        return DecisionPDFM(network=nn.Sequential(*layers), inner_steps=0, meta_lr=0.03, weight_decay=0)

    earlier, new = images(2400), images(4000)
    tasks = torch.arange(2400) % 6
    data = EpisodicDataModule.from_dataset(earlier.features, tasks, earlier.targets, earlier.groups, test_tasks=0)
    (run := trainer(max_steps=50)).fit(build(), data)
    run.save_checkpoint("first.ckpt")
    trainer(max_steps=150).fit(model := build(), data, ckpt_path="first.ckpt")

    def gap(decisions):
        return abs(decisions[new.groups == 1].mean() - decisions[new.groups == 0].mean())

    decisions = torch.tensor(model.adapt().predict(new.features).to_numpy()).float()
    assert gap(new.targets) > 0.45
    assert gap(decisions) < 0.08
    assert (decisions == new.targets).float().mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [("texts", 700), ("images", 240)])
def test_a_pretrained_encoder_gives_the_weights_of_a_fit_on_its_embeddings_on_one_process_and_on_two(kind, rows):
    from benchmarks import encoders

    try:
        problem = encoders.problem_of(kind, rows=rows)
    except OSError:
        if os.environ.get("FAIRMETA_REQUIRE_ORACLE"):
            raise
        pytest.skip("the pretrained model cannot be downloaded")
    expected = encoders.fit(problem, encoders.embed(problem), trainer(max_steps=10))
    for make in (trainer, two_processes):
        model = encoders.fit(problem, None, make(max_steps=10))
        assert_same_state(model.network, expected.network, 1e-4)
