"""No save loses a period, counts one twice, or undoes another job's work in silence."""

import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest

from lightning_fairmeta import TaskCorrection, load
from lightning_fairmeta.errors import FairMetaWarning, InputError
from tests.helpers import datamodule, sites
from tests.over_time.folders import NAMES, adapted, contents, month, recorded, rows_of, scores
from tests.rollout.helpers import adapt_all, fit, fitted, new_sites

pytestmark = pytest.mark.filterwarnings("ignore::lightning_fairmeta.errors.FairMetaWarning")


@cache
def january():
    return adapted().update(month(1), "2027-01")


@pytest.fixture(autouse=True)
def folder(isolated):
    january().save("sites")


def weights(models, name):
    return models[name].export().multipliers.tolist()


def test_adapting_again_keeps_the_record():
    again = load("sites").updated_by(adapted(2, ["new-1"]))
    assert recorded(again) == rows_of(1)
    again.save("sites")
    with warnings.catch_warnings(action="error", category=FairMetaWarning):
        adapted(3).save("sites")
    assert (load("sites").version, recorded("sites")) == (adapted(3).version, rows_of(1))
    assert scores(load("sites", version=again.version)) == scores(again)


def test_capacities_do_not_make_another_fit_and_none_is_lost_in_silence():
    limited = adapt_all(fitted("TaskCorrection"), new_sites(), capacity={"new-0": 0.2})
    load("sites").updated_by(limited).save("sites")
    with pytest.warns(FairMetaWarning, match=r"'new-0' had their own capacities \(0.2\)"):
        load("sites").updated_by(adapted())
    with pytest.warns(FairMetaWarning, match=r"'new-0' had their own capacities \(0.2\)"):
        adapted().save("sites")


@pytest.mark.slow
def test_a_new_fit_keeps_the_record_and_the_earlier_fit():
    other = adapt_all(fit(TaskCorrection("skill", group_aware=True), datamodule()), new_sites())
    with pytest.raises(InputError, match="another checkpoint or correction"):
        other.save("sites")
    other.save("sites", overwrite=True)
    assert (scores(load("sites")), recorded("sites")) == (scores(other), rows_of(1))
    assert scores(load("sites", version=january().version)) == scores(january())


@pytest.mark.parametrize("change", [{"positive": "no"}, {"sensitive": "gender"}, {"task": "office"}])
@pytest.mark.slow
def test_a_record_is_not_continued_with_other_tasks_groups_or_labels(change):
    columns = {"sex": change.get("sensitive", "sex"), "site": change.get("task", "site")}
    data = datamodule(sites().rename(columns=columns), **change)
    fair = TaskCorrection("skill", group_aware=True).fit(data, verbose=False, check=False)
    other = adapt_all(fair, new_sites().rename(columns=columns), check=False)
    before = contents("sites")
    with pytest.raises(InputError, match="No save drops a record"):
        other.save("sites", overwrite=True)
    assert contents("sites") == before
    adapted().save("unused")
    other.save("unused", overwrite=True)
    assert load("unused").versions["version"].tolist() == [other.version]


def test_nothing_else_replaces_a_record_not_even_a_damaged_one():
    for other in (adapted()["new-0"], fitted("TaskCorrection")):
        with pytest.raises(InputError, match="No save drops a record"):
            other.save("sites", overwrite=True)
    Path("sites/model.json").write_text("{")
    before = contents("sites")
    with pytest.raises(InputError, match="damaged.*No save drops a record"):
        adapted().save("sites", overwrite=True)
    assert contents("sites") == before


def test_a_job_that_runs_twice_counts_once():
    jobs = [load("sites").update(month(2), "2027-02") for _ in range(2)]
    jobs[0].save("sites")
    versions = load("sites").versions
    jobs[1].save("sites")
    assert recorded("sites") == rows_of(1, 2) and load("sites").versions.equals(versions)


def test_other_counts_of_a_period_need_overwrite_and_keep_its_place():
    load("sites").update(month(2), "2027-02").save("sites")
    rows = month(1).assign(hired=adapted().predict(month(1))).query("site == 'new-1'")[:50]
    mended = load("sites").update(rows, "2027-01", "hired", overwrite=True)
    with pytest.raises(InputError, match="other counts of the period '2027-01' at 'new-1'"):
        mended.save("sites")
    with pytest.raises(InputError, match="other counts"):
        january().updated_by(mended)
    mended.save("sites", overwrite=True)
    assert recorded("sites") == rows_of(1, 2) | {("2027-01", "new-1"): 50}
    assert load("sites").record.entries["period"].is_monotonic_increasing


@pytest.mark.slow
def test_jobs_at_different_sites_are_merged():
    north, south = (
        load("sites").update(month(2, [name]), "2027-02").updated_by(adapted(2, [name, f"near-{name}"]))
        for name in NAMES[:2]
    )
    north.save("sites")
    # A second save still knows which changes are its own.
    for _ in range(2):
        with pytest.warns(FairMetaWarning, match="keeps its later changes at 'near-new-0', 'new-0'"):
            south.save("sites")
        merged = load("sites")
        assert len(merged) == 5 and recorded(merged) == rows_of(1) | rows_of(2, names=NAMES[:2])
        assert [weights(merged, name) for name in NAMES[:2]] == [weights(north, "new-0"), weights(south, "new-1")]
    assert merged.version == north.updated_by(adapted(2, ["new-1", "near-new-1"])).version
    assert scores(load("sites", version=south.version)) == scores(south)


def test_jobs_that_change_one_site_are_refused_and_overwrite_keeps_the_periods_of_both():
    first = load("sites").update(month(2), "2027-02", capacity=0.3)
    second = load("sites").update(month(3), "2027-03")
    first.save("sites")
    before = contents("sites")
    with pytest.raises(InputError, match="'new-0'.*Load it again"):
        second.save("sites")
    assert contents("sites") == before
    with pytest.warns(FairMetaWarning, match=f"undoes.*{first.version}"):
        second.save("sites", overwrite=True)
    assert (load("sites").version, recorded("sites")) == (second.version, rows_of(1, 2, 3))


@pytest.mark.slow
def test_models_that_are_saved_again_undo_nothing():
    first = adapted()
    first.save("other")
    later = first.update(month(1), "2027-01").updated_by(adapted(2))
    later.save("other")
    first.save("other")
    assert (load("other").version, recorded("other")) == (later.version, rows_of(1))


@pytest.mark.slow
def test_models_from_elsewhere_that_lack_a_period_are_refused():
    with pytest.raises(InputError, match="Load it again"):
        adapted(2).update(month(2), "2027-02").save("sites")
    load("sites").save("published")
    load("sites").update(month(2), "2027-02").updated_by(adapted(2)).save("sites")
    load("sites").save("published")
    assert (load("published").version, recorded("published")) == (adapted(2).version, rows_of(1, 2))


@pytest.mark.slow
def test_threads_that_save_at_once_lose_no_period():
    jobs = [load("sites").update(month(2, [name]), "2027-02") for name in NAMES]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda job: job.save("sites"), jobs))
    assert recorded("sites") == rows_of(1, 2)


@pytest.mark.slow
def test_processes_that_repeat_a_refused_update_lose_no_period():
    context = multiprocessing.get_context("fork")
    numbers = range(2, 6)
    loaded = context.Barrier(len(numbers), timeout=120)

    def job(number):
        for attempt in range(len(numbers)):
            models = load("sites").update(month(number), f"2027-0{number}")
            if not attempt:
                loaded.wait()
            try:
                models.save("sites")
            except InputError as error:
                assert "Load it again" in str(error)
            else:
                break

    jobs = [context.Process(target=job, args=[number]) for number in numbers]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    assert [process.exitcode for process in jobs] == [0] * 4 and recorded("sites") == rows_of(1, *numbers)
