"""What is particular to each backend. `test_algorithms.py` holds them all to the reference."""

import copy
import subprocess
import sys
import threading
from unittest import mock
from unittest.mock import MagicMock

import numba
import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn

from benchmarks import baselines
from lightning_fairmeta import PDFM, DecisionPDFM
from lightning_fairmeta.backends.adapter import choose_backend
from lightning_fairmeta.backends.fused.backend import FusedBackend
from lightning_fairmeta.backends.fused.intrinsics import gemm
from lightning_fairmeta.backends.fused.threads import Run
from lightning_fairmeta.backends.general import GeneralBackend
from lightning_fairmeta.backends.graph import GraphBackend, capture
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.functional.primal_dual import InnerLoop
from tests.helpers import assert_same_state, datamodule, random_episodes, trainer

LOOP = InnerLoop(steps=4, primal_steps=1, lr=0.1, dual_lr=0.5)
ONE = torch.ones(1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(3, 1),
        lambda: nn.Sequential(nn.Linear(3, 5, bias=False), nn.ReLU(inplace=True), nn.Linear(5, 1, bias=False)),
        lambda: nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4), nn.ReLU(), nn.ReLU(), nn.Linear(4, 1)),
        lambda: nn.Sequential(nn.Sequential(nn.Linear(3, 5), nn.ReLU()), nn.Linear(5, 1), nn.ReLU()),
        lambda: build_mlp(3, (300, 200)),
        lambda: build_mlp(3, (9,) * 7),
    ],
    ids=["bare", "no bias", "no ReLU between", "nested with a last ReLU", "wide", "deep"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_the_fused_kernel_runs_any_plain_sequential(build, dtype, tolerance):
    network, episodes = build().to(dtype), random_episodes(rows=5, kept=0.8, dtype=dtype)
    fused = choose_backend("auto", network, LOOP)
    assert isinstance(fused, FusedBackend)
    ours, general = (runner.meta_gradient(episodes, ONE.to(dtype)) for runner in (fused, GeneralBackend(network, LOOP)))
    torch.testing.assert_close(ours[:3], general[:3], atol=tolerance, rtol=0)
    torch.testing.assert_close(ours.logits, general.logits * episodes.query.mask, atol=tolerance, rtol=0)


def test_the_fused_result_does_not_depend_on_the_threads(monkeypatch):
    runner, episodes = FusedBackend(build_mlp(3, (40, 40)), LOOP), random_episodes(tasks=13, rows=20, kept=0.8)
    alone, before = runner.meta_gradient(episodes, ONE), set(threading.enumerate())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(runner.meta_gradient(episodes, ONE), alone, atol=0, rtol=0)
    assert any(thread.name.startswith("fairmeta") for thread in set(threading.enumerate()) - before)


def test_threads_that_wait_between_steps_never_mix_up_two_batches(monkeypatch):
    network = build_mlp(3, (40, 40))
    batches = [random_episodes(tasks=tasks, rows=20, kept=0.8) for tasks in (7, 7, 7, 7, 7, 3)]
    expected = [FusedBackend(network, LOOP).meta_gradient(batch, ONE) for batch in batches]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    runner, found = FusedBackend(network, LOOP), []
    for announced, asked, is_right in np.random.default_rng(0).integers(len(batches), size=(400, 3)):
        runner.begin(batches[asked if is_right else announced], ONE)
        found.append((runner.meta_gradient(batches[asked], ONE), expected[asked]))
    torch.testing.assert_close(*zip(*found, strict=True), atol=0, rtol=0)


@pytest.mark.parametrize("code", [-1, 2])
def test_a_group_out_of_range_is_refused_and_the_next_batch_runs(code, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    runner, episodes = FusedBackend(build_mlp(3, (40, 40)), LOOP), random_episodes(tasks=13, rows=20)
    expected, wrong = runner.meta_gradient(episodes, ONE), copy.deepcopy(episodes)
    wrong.query.groups[5, 1] = code
    with pytest.raises(IndexError, match="group code"):
        runner.meta_gradient(wrong, ONE)
    torch.testing.assert_close(runner.meta_gradient(episodes, ONE), expected, atol=0, rtol=0)


class Wrapped(nn.Module):
    """Hides a stack of layers, so that vmap runs it."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, features):
        return self.layers(features)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Sigmoid, nn.LeakyReLU, nn.Identity])
def test_a_stack_of_layers_gets_the_meta_gradient_that_vmap_gives_it(activation):
    twice, frozen = nn.Linear(4, 4, bias=False), nn.Linear(3, 4).requires_grad_(False)
    inner = nn.Sequential(twice, activation(), twice, nn.ReLU(inplace=True))
    network = nn.Sequential(frozen, activation(), inner, nn.Linear(4, 1)).double()
    episodes = random_episodes(kept=0.7, dtype=torch.float64)
    found, expected = (GeneralBackend(own, LOOP).meta_gradient(episodes, ONE) for own in (network, Wrapped(network)))
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)
    assert found.gradient.abs().sum() > 0


CHANGES = {
    "nothing": lambda network, episodes, multipliers: None,
    "a weight": lambda network, episodes, multipliers: network[0].weight.data[0, 0].add_(1),
    "a multiplier": lambda network, episodes, multipliers: multipliers.add_(1),
    "a support row": lambda network, episodes, multipliers: episodes.support.features[0, 0].add_(1),
    "a query label": lambda network, episodes, multipliers: episodes.query.targets[0, 0].neg_().add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_work_done_ahead_is_used_only_if_nothing_has_changed(change, monkeypatch):
    network, episodes, multipliers = build_mlp(3, (40, 40)), random_episodes(tasks=13, rows=20), ONE.clone()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    (runner := FusedBackend(network, LOOP)).begin(episodes, multipliers)
    CHANGES[change](network, episodes, multipliers)
    expected = FusedBackend(network, LOOP).meta_gradient(episodes, multipliers)
    with mock.patch.object(Run, "start", autospec=True, side_effect=Run.start) as run_anew:
        torch.testing.assert_close(runner.meta_gradient(episodes, multipliers), expected, atol=0, rtol=0)
    assert run_anew.called == (change != "nothing")


@pytest.mark.parametrize("method", [PDFM, DecisionPDFM])
def test_a_fit_that_works_ahead_equals_one_on_a_single_thread(method, monkeypatch):
    def shrink_now_and_then(run, model, *_):
        model.network[0].weight.data.mul_(1 - run.global_step % 3 / 100)

    models = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.manual_seed(0)
        models.append(method(hidden=(40, 40)))
        meddling = LambdaCallback(on_train_batch_end=shrink_now_and_then)
        trainer(max_steps=10, callbacks=[meddling]).fit(models[-1], datamodule(tasks_per_batch=16, shots=10))
    assert_same_state(*models)


@pytest.mark.slow
def test_the_fused_kernel_is_compiled_once_for_all_processes():
    FusedBackend(nn.Linear(3, 1), LOOP).meta_gradient(random_episodes(), ONE)
    script = """
import torch
from lightning_fairmeta.backends.fused.backend import FusedBackend, InnerLoop, Rows
from lightning_fairmeta.backends.fused.threads import work
loop = InnerLoop(1, 1, 1, 1)
rows = Rows(torch.ones(1, 1, 2), *torch.ones(2, 1, 1), torch.ones(1, 1, dtype=torch.bool))
FusedBackend(torch.nn.Linear(2, 1), loop).adapt(rows, torch.ones(1))
print(len(work.stats.cache_hits), len(work.stats.cache_misses))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "0"]


def hooked():
    network = nn.Linear(5, 1)
    network.register_forward_hook(lambda _, __, output: 2 * output)
    return network


def tied():
    layer = nn.Linear(5, 5)
    return nn.Sequential(layer, nn.ReLU(), layer, nn.Linear(5, 1))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"network": nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))}, "holds a Tanh"),
        ({"network": nn.Sequential(nn.Linear(5, 3).requires_grad_(False), nn.Linear(3, 1))}, "frozen or shared"),
        ({"network": tied()}, "frozen or shared"),
        ({"network": hooked()}, "has hooks"),
        ({"constraint": lambda logits, rows: (logits[:, :1], rows.mask[:, :1])}, "not a built-in one"),
    ],
)
def test_auto_trains_what_the_fused_backend_refuses(options, reason):
    run = trainer()
    run.fit(PDFM(inner_steps=1, **options), datamodule())
    assert run.callback_metrics["val/loss"].isfinite()
    with pytest.raises(ValueError, match=f"backend='fused' does not apply, because .*{reason}"):
        trainer().fit(PDFM(backend="fused", **options), datamodule())


def test_the_fused_kernel_refuses_rows_of_another_width():
    with pytest.raises(ValueError, match=r"takes 4 features, but a row has shape \(5,\)"):
        trainer().fit(PDFM(nn.Linear(4, 1)), datamodule())


def test_a_run_resumes_on_another_backend():
    unbroken = PDFM(build_mlp(5, (6,)), backend="general")
    first, resumed = PDFM(copy.deepcopy(unbroken.network), backend="fused"), PDFM(build_mlp(5, (6,)), backend="general")
    run = trainer(max_steps=3)
    run.fit(first, datamodule())
    run.save_checkpoint("fused.ckpt")
    trainer(max_steps=6).fit(resumed, datamodule(), ckpt_path="fused.ckpt")
    trainer(max_steps=6).fit(unbroken, datamodule())
    assert_same_state(resumed, unbroken, 1e-5)


@pytest.mark.parametrize("build", [baselines.learn2learn_step, baselines.plain_loop_step, baselines.vmap_grad_step])
def test_the_benchmarks_baselines_do_the_same_work(build, learn2learn):
    model, batches = PDFM(build_mlp(3, (6, 5)), num_groups=2), [random_episodes() for _ in range(4)]
    network = copy.deepcopy(model.network)
    step = build(network, baselines.LOSSES["binary"])
    for batch in batches:
        step(batch)
    trainer().fit(model, iter(batches))
    assert_same_state(network, model.network, 1e-5)


def record_without_a_gpu(step, device):
    """Stand in for a CUDA graph: a replay sees only the recorded tensors, and overwrites the same outputs."""
    outputs = step()

    def replay():
        for output, value in zip(outputs, step(), strict=True):
            output.copy_(value)
        return outputs

    return replay


def test_a_recorded_step_follows_new_batches_weights_and_shapes():
    network = build_mlp(3, (4,))
    graph, results = GraphBackend(network, LOOP, record=record_without_a_gpu), []
    with pytest.warns(UserWarning, match="came in 4 shapes"):
        for rows in (3, 3, 4, 5, 6, 7, 3):
            episodes, multipliers = random_episodes(rows=rows), torch.rand(1)
            network[0].bias.data += 0.1
            results.append([run.meta_gradient(episodes, multipliers) for run in (graph, GeneralBackend(network, LOOP))])
    torch.testing.assert_close(*zip(*results, strict=True))


def test_a_recorded_step_follows_a_changed_number_and_a_replaced_buffer():
    class Tempered(nn.Linear):
        def forward(self, features):
            return super().forward(features) / self.temperature + self.shift

    def freeze(step, device):
        outputs = step()
        return lambda: outputs

    network, episodes = Tempered(3, 1), random_episodes()
    graph, shifts = GraphBackend(network, LOOP, record=freeze), [torch.zeros(()), torch.ones(())]
    for network.temperature, shift in ((1.0, shifts[0]), (0.5, shifts[0]), (0.5, shifts[1])):
        network.register_buffer("shift", shift)
        expected = GeneralBackend(network, LOOP).meta_gradient(episodes, ONE)
        torch.testing.assert_close(graph.meta_gradient(episodes, ONE), expected)


def test_a_step_that_cannot_be_recorded_runs_all_the_same():
    def refuse(step, device):
        raise RuntimeError("called a synchronizing CUDA operation")

    network, episodes = build_mlp(3, (4,)), random_episodes()
    with pytest.warns(UserWarning, match="cannot be captured"):
        result = GraphBackend(network, LOOP, record=refuse).meta_gradient(episodes, ONE)
    torch.testing.assert_close(result, GeneralBackend(network, LOOP).meta_gradient(episodes, ONE))


@pytest.mark.parametrize("fails_while", ["watched", "captured"])
def test_a_failed_capture_names_its_own_cause_and_gives_the_stream_back(fails_while, monkeypatch):
    cuda, state = MagicMock(), {"watched": "default", "captured": False}

    def end_capture():
        state["captured"] = False
        raise RuntimeError("operation failed due to a previous error during capture")

    def step():
        if state[fails_while] in (True, "error"):
            raise RuntimeError("the real cause")

    cuda.get_sync_debug_mode.return_value = "default"
    cuda.set_sync_debug_mode.side_effect = lambda mode: state.update(watched=mode)
    cuda.CUDAGraph().capture_begin.side_effect = lambda **_: state.update(captured=True)
    cuda.CUDAGraph().capture_end.side_effect = end_capture
    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="^the real cause$"):
        patched.setattr(torch, "cuda", cuda)
        capture(step, torch.device("cpu"))
    assert state == {"watched": "default", "captured": False}
    cuda.stream().__exit__.assert_called_once()
    cuda.current_stream().wait_stream.assert_called_once_with(cuda.Stream())


def test_a_cuda_graph_is_refused_on_the_cpu():
    with pytest.raises(ValueError, match="needs a CUDA device"):
        trainer().fit(PDFM(backend="cuda_graph"), datamodule())


def test_a_cuda_graph_is_refused_where_it_could_freeze_a_weight_of_the_users():
    with pytest.raises(ValueError, match="would freeze any Python value"):
        trainer().fit(PDFM(backend="cuda_graph", outer_term=lambda logits, *others: logits.mean()), datamodule())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_kernels_product_is_numpys_at_any_size_and_leaves_other_values_alone(dtype):
    @numba.njit
    def product(flips, sizes, alpha, a, b, beta, c, strides):
        gemm(flips, sizes, alpha, a, b, beta, c, strides)

    rng = np.random.default_rng(0)
    for _ in range(400):
        rows, columns, inner = sizes = tuple(rng.choice([0, 1, 3, 8, 16, 23, 40, 57, 96], 3).tolist())
        flips, beta = tuple((rng.random(2) < 0.5).tolist()), rng.choice([0, 0.5, 1])
        shapes = [(rows, inner)[:: -1 if flips[0] else 1], (inner, columns)[:: -1 if flips[1] else 1], (rows, columns)]
        a, b, c = (rng.normal(size=(height + 1, width + 3)).astype(dtype) for height, width in shapes)
        left, right = (
            whole[:-1, :-3].T if flip else whole[:-1, :-3] for whole, flip in zip((a, b), flips, strict=True)
        )
        expected = c.copy()
        expected[:-1, :-3] = -2 * left @ right + beta * c[:-1, :-3]
        c[:-1, :-3] *= 1 if beta else np.nan
        product(flips, sizes, -2.0, a.ravel(), b.ravel(), beta, c.ravel(), (a.shape[1], b.shape[1], c.shape[1]))
        np.testing.assert_allclose(c, expected, atol=1000 * np.finfo(dtype).eps)
