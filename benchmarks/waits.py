"""The waits that a user notices, beside those of the released commit.

    python -m benchmarks.waits [--released COMMIT] [PART ...]

Each measurement runs in a process of its own, after its imports. Run nothing else meanwhile.
"""

import argparse
import contextlib
import io
import multiprocessing
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything

import lightning_fairmeta
from benchmarks import baselines, scale, speed
from benchmarks.tables import header, row
from lightning_fairmeta.cli import main as fairmeta

FILES = {
    "500,000 rows of 50": scale.Case(500_000, numbers=40),
    "50,000 rows of 500": scale.Case(50_000, numbers=427, categories=(10,) * 70),
}
MANY_TASKS = scale.Case(2100 * 100, tasks=2100)
TESTED, ROUNDS, TURNS = 2000, 3, 5


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        action()
    return time.perf_counter() - start


def peak_megabytes(status: str) -> float:
    # Unlike getrusage, this does not start from the parent's peak.
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1000


def _data(folder: Path, **options: Any) -> Any:
    return lightning_fairmeta.EpisodicDataModule(folder / "table.csv", "task", "label", sensitive="group", **options)


def _fit(method: str, data: Any) -> tuple[Any, Trainer]:
    seed_everything(0)
    trainer = Trainer(max_steps=100, accelerator="cpu", barebones=True, limit_val_batches=0)
    trainer.fit(model := getattr(lightning_fairmeta, method)(), data)
    return model, trainer


def with_pandas(folder: Path) -> list[float]:
    return [_seconds(lambda: pd.read_csv(folder / "table.csv"))]


def set_up(folder: Path) -> list[float]:
    data = _data(folder)
    seconds = _seconds(lambda: data.setup("fit"))
    first = seconds + _seconds(lambda: next(iter(data.train_dataloader())))
    return [seconds, first, peak_megabytes(Path("/proc/self/status").read_text())]


def save_site(folder: Path) -> list[float]:
    model, _ = _fit("DecisionPDFM", _data(folder))
    model.adapt().save(folder / "site")
    pd.read_csv(folder / "table.csv", nrows=100).to_csv(folder / "start.csv", index=False)
    return []


def _predict(folder: Path, name: str) -> list[str]:
    return ["predict", *map(str, [folder / "site", folder / name, "--out", folder / "out.csv"])]


def predict(folder: Path) -> list[float]:
    _seconds(lambda: fairmeta(_predict(folder, "start.csv")))
    return [_seconds(lambda: fairmeta(_predict(folder, "table.csv")))]


def peak_of_predict(source: Path, folder: Path) -> float:
    """Run the command with only its own imports."""
    code = "from lightning_fairmeta.cli import main; main(); print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", code, *_predict(folder, "table.csv")]
    return peak_megabytes(subprocess.run(command, cwd=source, capture_output=True, text=True, check=True).stdout)


def test_many(folder: Path, method: str, unlabelled: float) -> list[float]:
    model, trainer = _fit(method, data := _data(folder, test_tasks=TESTED, val_tasks=20, unlabelled=unlabelled))
    return [min(_seconds(lambda: trainer.test(model, data, verbose=False)) for _ in range(2))]


class OwnNetwork(torch.nn.Module):
    """The default network, written with a ``forward`` of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Linear(speed.Case("cpu").features, speed.HIDDEN)
        self.second = torch.nn.Linear(speed.HIDDEN, speed.HIDDEN)
        self.last = torch.nn.Linear(speed.HIDDEN, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.last(self.second(self.first(features).relu()).relu())


def step(steps: int = 4000, backend: Any = "auto", own_network: bool = False) -> list[float]:
    """Time a whole call of ``fit`` with the default bar, logger, validation and checkpoints, after a first one."""

    def fit(steps: int) -> None:
        model = lightning_fairmeta.PDFM(OwnNetwork() if own_network else None, backend=backend)
        Trainer(max_steps=steps, accelerator="cpu").fit(model, data)

    data = lightning_fairmeta.EpisodicDataModule(speed.Case("cpu").table(), "task", "label", sensitive="group")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _seconds(lambda: fit(2))
        return [1000 * _seconds(lambda: fit(steps)) / steps]


def with_learn2learn() -> list[float]:
    return [speed.best_baseline(speed.Case("cpu"), baselines.learn2learn_step)["ms"]]


def measure(source: Path, function: Callable[..., list[float]], *arguments: Any, rounds: int = 1) -> list[float]:
    """Call a function in new processes, which import the package from the folder ``source``, and give the medians."""
    sys.path.insert(0, str(source))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, scale.quieten, max_tasks_per_child=1) as pool:
        results = [pool.submit(function, *arguments).result() for _ in range(rounds)]
    sys.path.pop(0)
    return list(map(statistics.median, zip(*(result or [] for result in results), strict=True)))


def reading(sources: dict[str, Path], folder: Path) -> None:
    header("File", "Version", "`read_csv`", "Set up", "First batch", "Peak MB", "`predict`", "Peak MB")
    for name, case in FILES.items():
        scale.write(case, folder)
        (unit,) = measure(sources["now"], with_pandas, folder, rounds=ROUNDS)
        for version, source in sources.items():
            rounds = ROUNDS if version == "now" else 1
            shutil.rmtree(folder / "site", ignore_errors=True)
            measure(source, save_site, folder)
            *times, peak = measure(source, set_up, folder, rounds=rounds)
            (predicting,), its_peak = measure(source, predict, folder, rounds=rounds), peak_of_predict(source, folder)
            ready, first, predicted = (f"{seconds / unit:.1f}" for seconds in (*times, predicting))
            row(name, version, f"{unit:.2f} s", ready, first, f"{peak:,.0f}", predicted, f"{its_peak:,.0f}")


def testing(sources: dict[str, Path], folder: Path) -> None:
    scale.write(MANY_TASKS, folder)
    header("Method", "Unlabelled share", *sources, "Times as fast")
    for case in (("DecisionPDFM", 0.5), ("PDFM", 0.0)):
        before, now = (measure(source, test_many, folder, *case)[0] for source in sources.values())
        row(f"`{case[0]}`", case[1], f"{before:.2f} s", f"{now:.2f} s", f"{before / now:.1f}")


def training(sources: dict[str, Path], folder: Path) -> None:
    ways = {"learn2learn": (sources["now"], with_learn2learn)} | {name: (path, step) for name, path in sources.items()}
    # They take turns, so that a busy minute of the machine slows them all.
    rounds = [[measure(*way)[0] for way in ways.values()] for _ in range(TURNS)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    header("Step", "ms", "Times as fast")
    for name, milliseconds in zip(ways, times, strict=True):
        row(name, f"{milliseconds:.2f}", f"{times[0] / milliseconds:.0f}")


def general(sources: dict[str, Path], folder: Path) -> None:
    header("Network", *(f"{name}, ms a step" for name in sources), "Times as fast")
    for name, is_own in {"A `Sequential`": False, "With its own `forward`": True}.items():
        rounds = [[measure(path, step, 400, "general", is_own)[0] for path in sources.values()] for _ in range(TURNS)]
        before, now = map(statistics.median, zip(*rounds, strict=True))
        row(name, f"{before:.1f}", f"{now:.1f}", f"{before / now:.2f}")


def main() -> None:
    parts = {part.__name__: part for part in (reading, testing, training, general)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--released", default="0cbed2a", help="the commit to compare with")
    options, root = parser.parse_args(), Path(__file__).parents[1]
    released = root / "build" / options.released
    if not released.exists():
        archive = subprocess.check_output(["git", "archive", options.released, "lightning_fairmeta"], cwd=root)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(released, filter="data")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part]({options.released: released, "now": root}, Path(folder))


if __name__ == "__main__":
    main()
