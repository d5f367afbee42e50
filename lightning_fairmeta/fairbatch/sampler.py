"""FairBatch for a training loop of your own."""

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Sampler

from lightning_fairmeta.errors import InputError, check_counts
from lightning_fairmeta.fairbatch.coding import TrainingRows
from lightning_fairmeta.fairbatch.held_out import contents_of, safe_rows
from lightning_fairmeta.fairbatch.logits import Forward, Model, beside, check_forward
from lightning_fairmeta.fairbatch.migrations import current_state
from lightning_fairmeta.fairbatch.sampling import SamplingDriver
from lightning_fairmeta.fairbatch.settings import Settings
from lightning_fairmeta.processes import Processes


class FairBatchSampler(Sampler[list[int]]):
    """A batch sampler whose mix of groups moves so as to close a gap. Call `step` after every batch.

    Where a ``torch.distributed`` process group exists when the sampler is built, the processes divide the rows and
    share one mix. ``batch_size`` is per process. The other arguments are those of `FairBatch`.

    Examples:
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> features, targets, groups = torch.randn(64, 3), torch.arange(64) % 2, ["a"] * 48 + ["b"] * 16
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> sampler = FairBatchSampler(targets, groups, batch_size=16, criterion="equalized_odds")
        >>> loader = DataLoader(TensorDataset(features, targets), batch_sampler=sampler)
        >>> sampler.shares[1, "b"]
        0.125
        >>> for x, y in loader:
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        ...     sampler.step(model, loader)
    """

    def __init__(
        self,
        targets: Any,
        groups: Any,
        batch_size: int,
        criterion: str = "equal_opportunity",
        *,
        positive: Any = None,
        forward: Forward = None,
        rule: str = "adaptive",
        tolerance: float = 0.005,
        alpha: float = 0.005,
        clean_share: float | None = None,
        warmup_epochs: int = 5,
        seed: int | None = None,
        classes: Sequence[Any] | None = None,
        check: bool = True,
        threshold: float | None = None,
        capacity: float | None = None,
    ) -> None:
        check_counts(1, batch_size=batch_size)
        check_forward(forward)
        self._settings = Settings(
            criterion=criterion,
            positive=positive,
            rule=rule,
            tolerance=tolerance,
            alpha=alpha,
            clean_share=clean_share,
            warmup_epochs=warmup_epochs,
            seed=seed,
            classes=classes,
            check=check,
            threshold=threshold,
            capacity=capacity,
        )
        self._rows = TrainingRows.read(targets, groups)
        self._batch_size = int(batch_size)
        self._driver = self._new_driver(Processes.current())
        self.forward = forward
        self.stepped_by_callback = False
        self._was_stepped = False
        self._begun: int | None = None
        self._dealt = 0
        self._connected: tuple[Any, Any] = (None, None)
        self._is_new = True

    def _new_driver(self, processes: Processes) -> SamplingDriver:
        return SamplingDriver(self._settings, self._rows, self._batch_size, self._steps(processes), processes)

    def _steps(self, processes: Processes) -> int:
        return math.ceil(len(self._rows.targets) / processes.count / self._batch_size)

    def hand_over(
        self, settings: Settings, rows: TrainingRows | None, loader: DataLoader, processes: Processes
    ) -> SamplingDriver:
        """Let a callback with these settings and rows drive, and refuse one that disagrees."""
        for field in fields(Settings):
            theirs = getattr(settings, field.name)
            ours = getattr(self._settings, field.name)
            left_out = theirs is None and field.default is None
            if theirs != ours and not left_out and field.name not in ("max_gap", "check", "lever"):
                raise InputError(
                    f"FairBatch has {field.name}={theirs!r}, but the loader's FairBatchSampler has {ours!r}. Give "
                    "both the same, or use a DataLoader without the sampler."
                )
        self._rows.check_length(len(loader.dataset))  # type: ignore[arg-type]
        if rows not in (None, self._rows):
            raise InputError("FairBatch and the loader's FairBatchSampler have different rows. Give them to one only.")
        self.stepped_by_callback = True
        self._was_stepped = True
        self._driver = self._new_driver(processes)
        return self._driver

    def __len__(self) -> int:
        # It comes first, since it may replace the driver.
        copies = self._copies()
        return self._steps(self._driver.processes) * copies

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches(self._copies())

    def _copies(self) -> int:
        """Return how often the caller needs each batch.

        Accelerate wraps a batch sampler in one that keeps every n-th batch for its process, and tells it nothing. The
        rows are divided already, so that caller gets each batch n times.
        """
        caller = inspect.currentframe().f_back.f_back.f_locals.get("self")  # type: ignore[union-attr]
        if type(caller).__name__ != "BatchSamplerShard":
            return 1
        if self._driver.processes != Processes.current():
            saved = None if self._is_new else self.state_dict()
            self._driver = self._new_driver(Processes.current())
            if saved:
                self.load_state_dict(saved)
        return caller.num_processes  # type: ignore[union-attr]

    def _batches(self, copies: int) -> Iterator[list[int]]:
        driver = self._driver
        if self._begun == driver.epoch and not self.stepped_by_callback:
            if self._dealt == driver.steps and not self._was_stepped and self._settings.check:
                raise InputError(
                    "FairBatchSampler dealt an epoch without being steered. Call sampler.step(model, loader) after "
                    "every batch; with a Lightning Trainer, add the FairBatch callback. For a pass before training, "
                    "use a plain DataLoader, or give check=False."
                )
            driver.begin_epoch(driver.epoch + 1)
        self._begun = driver.epoch
        self._dealt = 0
        for rows in driver.batches():
            self._dealt += 1
            yield from itertools.repeat(rows, copies)

    def step(self, model: nn.Module, loader: DataLoader) -> None:
        """Count a batch as trained on. Every few batches, measure ``model`` on rows that ``loader`` loads."""
        driver = self._driver
        if driver.scorer is None or self._connected[0] is not model or self._connected[1] is not loader:
            self._connect(model, loader)
        if self._begun != driver.epoch or self._dealt == 0:
            raise InputError("step was called with no batch to count. Call it once after every batch of the loader.")
        self._was_stepped = True
        driver.advance()
        if driver.epoch != self._begun:
            driver.controller.check_scores()

    def _connect(self, model: nn.Module, given: Any) -> None:
        # Fabric and Accelerate each wrap the loader.
        loader = getattr(given, "_dataloader", getattr(given, "base_dataloader", given))
        batches = getattr(loader, "batch_sampler", None)
        if getattr(batches, "batch_sampler", batches) is not self:
            raise InputError("step needs the loader that was built as DataLoader(data, batch_sampler=sampler).")
        if self._driver.processes != Processes.current():
            raise InputError("FairBatchSampler was built before the processes were joined. Build it after launching.")
        self._rows.check_length(len(loader.dataset))
        may_memorise = not self._settings.published and safe_rows(model) > len(self._rows.targets)
        if self._driver.holds_back or (self._is_new and may_memorise):
            self._driver.hold_back(True, contents_of(loader, model))
        self._driver.connect(loader, Model(model, self.forward, partial(beside, model)))
        self._connected = model, given
        self._is_new = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connected": (None, None)}

    @property
    def shares(self) -> dict[tuple[Any, Any], float]:
        """The share of a batch that each (label, group) should have now."""
        return self._driver.shares

    @property
    def figures(self) -> dict[str, float]:
        """What the callback would log, without the prefix ``fairbatch/``."""
        return self._driver.figures()[""]

    def state_dict(self) -> dict[str, Any]:
        """Return all that a new sampler needs to continue after the last `step`."""
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._driver.load_state_dict(current_state(state_dict))
        self._begun = None
        self._is_new = False
