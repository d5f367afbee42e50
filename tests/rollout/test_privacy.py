"""Files hold no person, and still know the rows that a model adapted on."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from lightning_fairmeta import DecisionPDFM, TaskCorrection, load
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.serving.sketch import UsedRows
from tests.helpers import datamodule, sites, trainer
from tests.rollout.helpers import fit, fitted

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")
STORED = Path(__file__).parents[1] / "stored"


def all_files(table, **options):
    """Give the bytes of a checkpoint, a saved correction, a saved model and an ONNX file."""
    model, run = DecisionPDFM(hidden=[4]), trainer()
    run.fit(model, datamodule(table, **options))
    run.save_checkpoint("files/model.ckpt")
    fit(TaskCorrection("skill"), datamodule(table, **options)).save("files/correction")
    site = model.adapt(table[:100])
    site.save("files/site")
    site.export_onnx("files/site.onnx")
    return b"".join(path.read_bytes() for path in Path("files").rglob("*") if path.is_file())


@pytest.mark.parametrize("visits", [3, 25])
def test_no_file_holds_a_persons_address_or_index_or_an_extreme_number(visits):
    people = sites((600 // visits,) * 6)
    people["contact"] = [f"person{number}@example.org" for number in people.index]
    table = sites((600,) * 6, 1).assign(**people.loc[people.index.repeat(visits), ["sex", "contact"]].to_dict("list"))
    table["pay"] = np.random.default_rng(0).normal(50_000, 9000, len(table)).round()
    table.loc[5, "pay"] = 123_457
    table.index = [f"case-{number}" for number in table.index]
    content = all_files(table, kinds={"contact": "category"}, check=False)
    assert b"green" in content and b"example.org" not in content and b"case-" not in content
    (tails,) = [
        one["tails"]
        for one in json.loads(Path("files/site/model.json").read_text())["schema"]["encoder"]
        if one["name"] == "pay"
    ]
    assert tails["reach"] == 200_000


def stored(folder):
    """Give a saved model's description of its task, and its tensors."""
    (task,) = json.loads(Path(folder, "model.json").read_text())["tasks"].values()
    return task, safetensors.numpy.load_file(*Path(folder).glob("*.safetensors"))


def test_what_is_kept_of_rows_is_the_same_whoever_has_which_group_and_label():
    rows = sites((200,), 5).assign(site="new")
    shuffled = rows.assign(**rows[["sex", "outcome"]].sample(frac=1, random_state=0).to_dict("list"))
    kept = []
    for name, own in {"first": rows, "second": shuffled}.items():
        fitted("TaskCorrection").adapt(own, check=False).save(name)
        task, tensors = stored(name)
        kept.append((task["used_rows"], tensors["fairmeta.tasks.fairmeta.profile"].tolist()))
    assert kept[0] == kept[1]


@pytest.mark.parametrize("secret", ["sex", "outcome"])
def test_a_saved_model_tells_no_more_of_a_persons_group_or_label_than_its_predictions(secret):
    """The attacker has the file and every other column, and is even told the secret of four in five of the people."""
    rows = sites((1000,), 5).assign(site="new")
    fitted("TaskCorrection").adapt(rows).save("site")
    site = load("site")
    known = rows.drop(columns=secret)
    scores = site.predict_proba(known).to_numpy()
    from_predictions = np.c_[site.encode(known), scores]

    from_file = []
    for value in rows[secret].unique():
        hashes = row_hashes(site.encode(known.assign(**{secret: value})))
        from_file.append(site.task.used_rows.sketch.p_values(hashes, np.arange(len(rows)), len(rows)))

    def auc(evidence):
        guesses = cross_val_predict(LogisticRegression(), evidence, rows[secret], method="decision_function")
        return roc_auc_score(rows[secret], guesses)

    assert auc(np.c_[from_predictions, *from_file]) <= auc(from_predictions) + 0.002
    task, tensors = stored("site")
    assert len(json.dumps(task["used_rows"])) < len(rows) / 3
    assert not any(len(rows) in tensor.shape or tensor.size == 2 * len(rows) for tensor in tensors.values())


def test_a_sketch_cannot_say_of_one_row_that_it_was_used_or_that_it_was_not():
    used, others = np.random.default_rng(0).integers(2**64, size=(2, 4000), dtype=np.uint64)
    sketch = UsedRows.of(used, np.zeros(4000, dtype=int), 0).sketch
    agree = [(sketch.p_values(own, np.arange(4000), 4000) < 1).mean() for own in (used, others)]
    assert agree == pytest.approx([0.84, 0.5], abs=0.025)


def test_a_saved_model_does_not_grow_with_its_rows():
    sizes = []
    for rows in (5000, 20_000):
        fitted("TaskCorrection").adapt(unlabelled=sites((rows,), 5).assign(site="new")).save(str(rows))
        sizes.append(sum(path.stat().st_size for path in Path(str(rows)).iterdir()))
    assert sizes[1] < sizes[0] + 100


def test_an_old_model_that_is_saved_again_loses_its_rows_hashes():
    (old,) = (STORED / "0.3.0" / "scores-tasks").glob("*.safetensors")
    hashes = safetensors.numpy.load_file(old)["fairmeta.tasks.fairmeta.used_rows"]
    load(old.parent).save("again")
    content = b"".join(path.read_bytes() for path in Path("again").iterdir())
    assert len(hashes) == 400 and not any(one.tobytes() in content or str(one).encode() in content for one in hashes)


@pytest.mark.parametrize("levels", [2, 5, 20, 600, 10**9])
def test_overlap_is_found_among_any_number_of_kinds_of_rows_and_not_imagined(levels):
    rng = np.random.default_rng(0)
    kinds = pd.util.hash_array(rng.integers(levels, size=60_000))
    groups = rng.integers(2, size=60_000)
    used = UsedRows.of(kinds[:1000], groups[:1000], 20)

    def overlap(rows):
        return used.overlap(kinds[rows], groups[rows])

    assert overlap(rng.permutation(1000)) and overlap(np.arange(20)) and overlap(np.arange(5000))
    assert overlap(np.arange(300, 1300))
    assert not any(overlap(np.arange(start, start + 1000)) for start in range(1000, 59_000, 1000))
