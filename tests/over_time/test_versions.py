"""Each set of rules has one identifier, and a folder keeps them all."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
import torch

from lightning_fairmeta import AdaptedTasks, load
from lightning_fairmeta.errors import InputError
from tests.over_time.folders import adapted, contents, fairmeta, month, recorded, rows_of, scores
from tests.release import files
from tests.release.record import STORED
from tests.rollout.helpers import adapt_all, fitted, new_sites, own_network

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


def rebuilt(models, **changes):
    """Models of the same parts, which know no version yet."""
    parts = {name: getattr(models, name) for name in ("network", "architecture", "schema", "seen", "tasks")}
    return AdaptedTasks(**parts | changes)


def test_a_version_changes_with_any_rule_and_with_nothing_else():
    sites = adapted()
    task = sites.tasks["new-1"]

    def with_task(**changes):
        return rebuilt(sites, tasks=sites.tasks | {"new-1": replace(task, **changes)})

    network = copy.deepcopy(sites.network)
    network.linear.bias.data += 1e-6
    nudged = task.weights["multipliers"].nextafter(torch.tensor(9.0))
    others = [
        with_task(weights=task.weights | {"multipliers": nudged}),
        rebuilt(sites, tasks=sites.tasks | {"new-0": task, "new-1": sites.tasks["new-0"]}),
        rebuilt(sites, tasks={"new-1": task}),
        rebuilt(sites, tasks={"other": task}),
        rebuilt(sites, network=network),
        rebuilt(sites, schema=replace(sites.schema, group_keys=sites.schema.group_keys[::-1])),
    ]
    versions = {sites.version, *(models.version for models in others)}
    assert len(versions) == 7 and all(re.fullmatch("v[0-9a-f]{12}", version) for version in versions)
    assert with_task(cautions=["Odd."], forecaster=None).version == sites.version
    assert with_task(weights=task.weights | {"blend": sites.network.blend}).version == sites.version


@pytest.mark.parametrize(
    "name", ["TaskCorrection", *(pytest.param(name, marks=pytest.mark.slow) for name in ("PDFM", "own network"))]
)
def test_a_version_outlasts_files_and_copies(name):
    sites = adapt_all(fitted(name), new_sites((60,) * 3)).update(month(1), "2027-01")
    sites.save("sites")
    sites["new-1"].save("one")
    network = own_network() if name == "own network" else None
    loaded = load("sites", network)
    for models in (loaded, pickle.loads(pickle.dumps(sites)), copy.deepcopy(loaded)):
        assert models.version == rebuilt(models).version == models["new-1"].version == sites.version
        pd.testing.assert_frame_equal(models.record.entries, sites.record.entries)
        pd.testing.assert_frame_equal(models.record.cells, sites.record.cells)
    assert load("one", network).version == sites.version


@pytest.mark.slow
def test_another_process_gives_the_same_rules_the_same_version():
    fitted("TaskCorrection").save("fair")
    new_sites().to_csv("new.csv", index=False)
    code = "from lightning_fairmeta import load; print(load('fair').adapt_all('new.csv', verbose=False).version)"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert printed.strip() == adapt_all(fitted("TaskCorrection"), "new.csv").version


@pytest.mark.slow
def test_a_sites_onnx_file_has_the_version_of_its_set():
    adapted()["new-1"].export_onnx("site.onnx")
    metadata = onnxruntime.InferenceSession("site.onnx").get_modelmeta().custom_metadata_map
    assert metadata == {"version": adapted().version}


def test_a_moved_folder_gives_each_version_with_the_whole_record_even_one_that_was_never_saved():
    first = adapted()
    second = first.update(month(1), "2027-01").updated_by(adapted(2, ["new-1", "added"]))
    third = second.update(month(2), "2027-02").updated_by(adapted(3))
    third.save("here")
    shutil.move("here", "there")
    for models in (first, second, third):
        loaded = load("there", version=models.version)
        assert (loaded.version, rebuilt(loaded).version) == (models.version, models.version)
        assert (list(loaded), scores(loaded)) == (list(models), scores(models))
        assert recorded(loaded) == rows_of(1, 2)
    listed = load("there").versions
    assert set(third.record.entries["version"]) <= set(listed["version"])
    assert listed.iloc[[0, -1]][["version", "last_period"]].to_numpy().tolist() == [
        [first.version, None],
        [third.version, "2027-02"],
    ]
    with pytest.raises(InputError, match=f"no version 'v0'.*{first.version}.*{second.version}.*{third.version}"):
        load("there", version="v0")


def test_a_rollback_keeps_the_record_and_the_later_versions(capsys):
    first = adapted()
    later = first.update(month(1), "2027-01").updated_by(adapted(2, ["new-1", "added"]))
    later.save("sites")
    fairmeta(f"rollback sites --version {first.version}")
    assert "no model of 'added'" in capsys.readouterr().out
    assert (load("sites").version, scores(load("sites"))) == (first.version, scores(first))
    load("sites").update(month(2), "2027-02").save("sites")
    assert load("sites").record.entries["version"].iloc[-1] == first.version

    fairmeta(f"rollback sites --version {later.version}")
    assert (scores(load("sites")), recorded("sites")) == (scores(later), rows_of(1, 2))
    before = contents("sites")
    capsys.readouterr()
    fairmeta("rollback sites")
    assert re.findall("v[0-9a-f]{12}", capsys.readouterr().out) == load("sites").versions["version"].tolist()
    with pytest.raises(SystemExit, match="2"):
        fairmeta("rollback sites --version 1e5")
    assert re.search(f"no version '1e5'.*{first.version}", capsys.readouterr().err)
    assert contents("sites") == before


def test_saving_an_earlier_version_makes_it_current():
    adapted(1).save("sites")
    adapted(2).save("sites")
    load("sites", version=adapted(1).version).save("sites")
    assert load("sites").versions["version"].tolist() == [adapted(seed).version for seed in (1, 2, 1)]


@pytest.mark.slow
def test_a_damaged_version_does_not_keep_the_current_one_from_working():
    adapted(1).save("sites")
    adapted(2).save("sites")
    (patch,) = Path("sites").glob("earlier-*")
    patch.write_bytes(patch.read_bytes()[:-1])
    load("sites").update(month(1), "2027-01").save("sites")
    assert recorded("sites") == rows_of(1)
    with pytest.raises(InputError, match=f"{patch.name} does not match"):
        load("sites", version=adapted(1).version)


@pytest.mark.slow
def test_the_folder_grows_with_neither_rows_nor_repeated_saves_nor_other_sites():
    def size(folder):
        return sum(map(len, contents(folder).values()))

    for folder, rows in (("few", 100), ("many", 10_000)):
        adapted().update(new_sites((rows,) * 3, seed=5), "2027-01").save(folder)
    assert size("many") == pytest.approx(size("few"), rel=0.02)
    before = size("few")
    load("few").save("few")
    assert size("few") == before

    names = [f"site-{number}" for number in range(20)]
    adapted(1, names).save("sites")
    load("sites").updated_by(adapted(2, names[:1])).save("sites")
    (patch,) = Path("sites").glob("earlier-*")
    assert patch.stat().st_size < Path("sites/model.json").stat().st_size / len(names)


@pytest.mark.parametrize("folder", sorted(path.name for path in (STORED / "0.3.0").glob("*-tasks")))
@pytest.mark.slow
def test_a_released_folder_is_updated_and_keeps_its_rules_as_a_version(folder):
    shutil.copytree(STORED / "0.3.0" / folder, "old")
    name = folder.removesuffix("-tasks")
    network = files.network_of(name).get("network")
    old = load("old", network)
    assert rebuilt(old).version == old.version
    rows = files.new_rows(name, 2)
    old.update(rows, "2027-01", check=False).save("old")
    assert json.loads(Path("old/model.json").read_text())["format_version"] == 3
    assert sum(recorded(load("old", network)).values()) == len(rows)
    earlier = load("old", network, version=old.version)
    assert earlier.predict(rows, check=False).equals(old.predict(rows, check=False))
    assert rebuilt(earlier).version == old.version


def test_one_sites_model_of_format_1_has_a_version_but_no_earlier_ones():
    shutil.copytree(STORED / "format-1" / "site", "site")
    version = load("site").version
    load("site", version=version).save("site")
    assert load("site").version == version
    with pytest.raises(InputError, match="Only a folder of the models from adapt_all"):
        load("site", version="v0")
