"""Saving and adapting from several processes and threads, as a web service would."""

import copy
import multiprocessing
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from lightning_fairmeta import LAFTR, PDFM, DecisionPDFM, load
from lightning_fairmeta.correction.logistic import one_thread
from tests.helpers import assert_same_state, datamodule, sites, trainer
from tests.test_networks import Mixed

ROWS = sites((400,), seed=1).assign(site="new")
TRIALS = 200


@pytest.mark.parametrize("same_model", [False, True])
@pytest.mark.slow
def test_with_two_writers_and_a_reader_every_load_gives_one_of_the_models_whole(same_model):
    model = PDFM(hidden=[4], inner_lr=0.3)
    trainer().fit(model, datamodule())
    first, second = model.adapt(ROWS[:20]), model.adapt(ROWS[:20] if same_model else ROWS[20:40])
    whole = [site.export()[0].weight.tolist() for site in (first, second)]
    first.save("site")
    context = multiprocessing.get_context("fork")
    start, saved = context.Barrier(3, timeout=60), context.Value("i", 0)

    def write(site):
        for _ in range(TRIALS):
            start.wait()
            site.save("site")
            with saved.get_lock():
                saved.value += 1

    writers = [context.Process(target=write, args=(site,), daemon=True) for site in (first, second)]
    for writer in writers:
        writer.start()
    for trial in range(1, TRIALS + 1):
        start.wait()
        finished = False
        while not finished:
            # The last load of a trial begins after both saves.
            finished = saved.value == 2 * trial
            assert load("site").export()[0].weight.tolist() in whole
            assert not any(writer.exitcode for writer in writers)
    for writer in writers:
        writer.join()
    assert len(list(Path("site").iterdir())) == 2


def test_a_load_outlasts_a_save_between_its_two_reads(monkeypatch):
    model, read_bytes = PDFM(), Path.read_bytes
    trainer().fit(model, datamodule())
    model.adapt(ROWS[:20]).save("site")
    later = model.adapt(ROWS[20:40])

    def save_first(path):
        if path.suffix == ".safetensors":
            monkeypatch.setattr(Path, "read_bytes", read_bytes)
            later.save("site")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", save_first)
    assert load("site").predict_proba(ROWS).equals(later.predict_proba(ROWS))


def process_settings():
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), torch.backends.mha.get_fastpath_enabled()
    # pandas sets this one for a moment whenever it looks up a dtype, and its threads can leave it behind.
    filters = [one for one in warnings.filters if one != ("always", None, DeprecationWarning, None, 0)]
    return attention, torch.backends.cudnn.enabled, filters, torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "build",
    [PDFM, lambda: PDFM(backend="general"), lambda: PDFM(Mixed(), inner_steps=2), DecisionPDFM, LAFTR],
    ids=["fused", "general", "attention and dropout", "DecisionPDFM", "LAFTR"],
)
@pytest.mark.filterwarnings("ignore:This method makes no use")
@pytest.mark.slow
def test_threads_that_adapt_save_and_load_get_the_results_of_one_and_change_nothing(build):
    model = build()
    trainer(max_steps=2).fit(model, datamodule())
    network = model.network if model.architecture.users_network else None

    def serve(number):
        model.adapt(ROWS[20 * number :][:20], ROWS[300:]).save(f"site-{number}")
        return load(f"site-{number}", network).predict_proba(ROWS[:30]).tolist()

    expected = list(map(serve, range(8)))
    before, modes, settings = copy.deepcopy(model), [part.training for part in model.modules()], process_settings()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(serve, range(8)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    assert_same_state(model, before)
    assert [part.training for part in model.modules()] == modes
    assert process_settings() == settings


def test_a_fit_does_not_bring_back_a_filter_that_another_thread_set_for_a_moment():
    before = list(warnings.filters)
    with ExitStack() as other_thread:
        other_thread.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        with one_thread():
            other_thread.close()
    assert warnings.filters == before


@pytest.mark.filterwarnings("error")
def test_a_warning_of_convergence_is_hidden_only_during_a_fit():
    with one_thread():
        warnings.warn("ours", ConvergenceWarning, stacklevel=1)
    with pytest.raises(ConvergenceWarning):
        warnings.warn("the user's", ConvergenceWarning, stacklevel=1)


@pytest.mark.slow
def test_a_process_that_is_forked_after_the_import_can_use_torchs_threads():
    code = """
import os, signal, torch
torch.set_num_threads(2)
from lightning_fairmeta import *
if not os.fork():
    signal.alarm(20)
    torch.ones(10**6).exp()
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
