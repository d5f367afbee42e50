"""Time a step of ``Trainer.fit`` against learn2learn and ``vmap(grad)``.

    python -m benchmarks.speed [--device cuda] [PART ...]

Each measurement runs in a process of its own. Run nothing else meanwhile.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, TQDMProgressBar

from benchmarks import baselines
from benchmarks.tables import header, row
from lightning_fairmeta import PDFM, EpisodicDataModule
from lightning_fairmeta.functional.networks import build_mlp

SUPPORT, QUERY, HIDDEN = 20, 40, 40
PARTS = ["step", "labels", "growth", "memory"]


@dataclass(frozen=True)
class Case:
    """The paper's settings, unless changed."""

    device: str
    features: int = 12
    tasks: int = 8
    rows: int = 50_000
    target_type: Any = "binary"
    threads: int = torch.get_num_threads()

    def table(self) -> pd.DataFrame:
        rng = np.random.default_rng(0)
        table = pd.DataFrame(rng.standard_normal((self.rows, self.features), dtype=np.float32)).add_prefix("x")
        group = rng.integers(2, size=self.rows)
        level = table["x0"] + group / 2 + rng.normal(size=self.rows)
        label = {"binary": level > 0, "multiclass": pd.qcut(level, 5, False), "continuous": level}[self.target_type]
        return table.assign(task=rng.integers(25, size=self.rows), group=group, label=label)

    def data(self) -> EpisodicDataModule:
        return EpisodicDataModule(
            self.table(), "task", "label", sensitive="group", tasks_per_batch=self.tasks, target_type=self.target_type
        )

    def operations(self) -> float:
        """Count the floating-point operations in the matrix products of one step of the fused kernel."""
        first, deep = (self.features + 1) * HIDDEN, (HIDDEN + 1) * (HIDDEN + 1)
        inner = baselines.INNER_STEPS * SUPPORT * (10 * deep + 2 * SUPPORT * HIDDEN)
        outer = first * (4 * SUPPORT + 2 * QUERY) + 3 * deep * QUERY + SUPPORT**2 * (self.features + 1)
        return 2.0 * self.tasks * (inner + outer)


def _clock(case: Case) -> float:
    if case.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_fit(case: Case, backend: str, steps: int, tqdm: bool = False) -> dict[str, float]:
    """Time a whole call of ``fit`` with the default bar, logger, validation and checkpoints, after a first one."""
    data, peaks, inside = case.data(), [], []
    Trainer(max_steps=2, accelerator=case.device, devices=1).fit(PDFM(backend=backend), data)

    def time_backend(trainer: Trainer, model: PDFM) -> None:
        if trainer.global_step:
            return
        meta_gradient = model.adapter.backend.meta_gradient

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = meta_gradient(*arguments)
            inside.append(time.perf_counter() - start)
            return result

        model.adapter.backend.meta_gradient = timed

    watch = LambdaCallback(
        on_train_epoch_start=time_backend, on_train_epoch_end=lambda *_: peaks.append(_peak_megabytes())
    )
    callbacks = [watch, TQDMProgressBar()] if tqdm else [watch]
    trainer = Trainer(max_steps=steps, accelerator=case.device, devices=1, callbacks=callbacks)
    start = _clock(case)
    trainer.fit(PDFM(backend=backend), data)
    seconds = _clock(case) - start
    return {"ms": 1000 * seconds / steps, "share": sum(inside) / seconds, "early": peaks[len(peaks) // 10]}


def time_baseline(case: Case, build: Callable[..., baselines.Step]) -> dict[str, float]:
    """Time the bare step on ready batches, without a Trainer, logging or validation."""
    data, times = case.data(), []
    network = build_mlp(case.features, (HIDDEN, HIDDEN), data.num_outputs).to(case.device)
    step = build(network, baselines.LOSSES[case.target_type])
    for batch in itertools.islice(data.train_dataloader(), 2 + max(1, 100 // case.tasks)):
        on_device, start = batch.to(case.device), _clock(case)
        step(on_device)
        times.append(_clock(case) - start)
    return {"ms": 1000 * statistics.median(times[1:])}


def time_product(case: Case) -> dict[str, float]:
    """Find the most operations a second that a large matrix product reaches."""
    matrix, times = torch.randn(2048, 2048, device=case.device), []
    for _ in range(6):
        start = _clock(case)
        matrix @ matrix
        times.append(_clock(case) - start)
    return {"rate": 2 * 2048**3 / min(times)}


def _in_child(function: Callable[..., dict[str, float]], case: Case, *arguments: Any) -> dict[str, float]:
    torch.set_num_threads(case.threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # The bars are drawn as on a terminal, into a file.
        os.environ["FORCE_COLOR"] = "1"
        with Path("output").open("w") as output:
            os.dup2(output.fileno(), 1)
            return function(case, *arguments) | {"peak": _peak_megabytes()}


def measure(function: Callable[..., dict[str, float]], case: Case, *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_in_child, function, case, *arguments).result()


def best_baseline(case: Case, build: Callable[..., baselines.Step]) -> dict[str, float]:
    """Give a baseline the number of threads that suits it best."""
    counts = {1, case.threads} if case.device == "cpu" and case.tasks == 8 else {1}
    return min((measure(time_baseline, replace(case, threads=n), build) for n in counts), key=lambda run: run["ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    paper, fast = Case(options.device), "fused" if options.device == "cpu" else "cuda_graph"
    has_oracle = find_spec("learn2learn") is not None
    loop = baselines.learn2learn_step if has_oracle else baselines.plain_loop_step
    loop_name = "learn2learn" if has_oracle else "Task by task"

    if "step" in options.parts:
        header("Way", "ms a step", "Times as fast", "Peak MB")
        runs = {loop_name: best_baseline(paper, loop), "`vmap(grad)`": best_baseline(paper, baselines.vmap_grad_step)}
        runs["`general`"] = measure(time_fit, paper, "general", 200)
        runs[f"`{fast}`"] = measure(time_fit, paper, fast, 4000)
        if options.device == "cpu":
            runs["`fused`, tqdm's bar"] = measure(time_fit, paper, "fused", 2000, True)
        else:
            runs["`fused`"] = measure(time_fit, paper, "fused", 4000)
            runs["`fused`, without the GPU"] = measure(time_fit, replace(paper, device="cpu"), "fused", 4000)
        for name, run in runs.items():
            row(name, f"{run['ms']:.1f}", f"{runs[loop_name]['ms'] / run['ms']:.1f}", f"{run['peak']:.0f}")

    if "labels" in options.parts:
        header("Label", f"{loop_name}, ms a step", f"`{fast}`", "Times as fast")
        for target_type in baselines.LOSSES:
            case = replace(paper, target_type=target_type)
            theirs, ours = best_baseline(case, loop)["ms"], measure(time_fit, case, fast, 4000)["ms"]
            row(f"`{target_type}`", f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}")

    if "growth" in options.parts:
        rate = measure(time_product, paper)["rate"]
        header("Change", "ms a step", f"Against {loop_name}", "In the backend", "Times the limit", "Peak MB")
        changes: list[dict[str, int]] = [{}, {"features": 100}, {"rows": 500_000}, {"tasks": 64}, {"tasks": 512}]
        for change in changes:
            case = replace(paper, **change)
            ours = measure(time_fit, case, fast, max(100, 16_000 // case.tasks))
            name = ", ".join(f"{value:,} {key}" for key, value in change.items()) or "None"
            ratio, limit = best_baseline(case, loop)["ms"] / ours["ms"], 1000 * case.operations() / rate
            cells = (f"{ours['ms']:.1f}", f"{ratio:.1f}", f"{ours['share']:.0%}", f"{ours['ms'] / limit:.0f}")
            row(name, *cells, f"{ours['peak']:.0f}")
        print(f"\nThe limit is the step's arithmetic at {rate / 1e9:.0f} GFLOP/s, the rate of a large matrix product.")

    if "memory" in options.parts:
        large = replace(paper, rows=500_000, features=100)
        run = measure(time_fit, large, fast, 20_000)
        print(
            f"\nWith an encoded table of {4 * large.rows * large.features / 2**20:.0f} MB, peak memory is "
            f"{run['early']:.0f} MB after 2,200 steps and {run['peak']:.0f} MB after 20,000."
        )


if __name__ == "__main__":
    main()
