"""Running a whole comparison."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
from tqdm.auto import tqdm

from lightning_fairmeta.atomic import write_together
from lightning_fairmeta.comparison import candidates, protocol, your_model
from lightning_fairmeta.comparison.candidates import Candidate, Entrants
from lightning_fairmeta.comparison.finding import finding
from lightning_fairmeta.comparison.results import choose_weight, records_of, tabulate
from lightning_fairmeta.comparison.runs import Outcome, Run, RunCache, execute, fingerprint
from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.core.sums import GAP_NAMES, Criterion
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.data.splits import can_be_judged
from lightning_fairmeta.errors import InputError, check_amounts, check_counts, warn
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.methods.callbacks import name_of_table
from lightning_fairmeta.methods.figures import summarise
from lightning_fairmeta.outputs import FileKind
from lightning_fairmeta.pages import PAGE
from lightning_fairmeta.reporting import tracking
from lightning_fairmeta.reporting.report import render_report
from lightning_fairmeta.reporting.small_groups import hide_small_tasks, hide_small_worst_tasks
from lightning_fairmeta.tables.spreadsheet import as_csv

GRID = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
_TABLE = FileKind.of_table("a table of a comparison", "method", "shots")
_FILES = {"results.csv": _TABLE, "tasks.csv": _TABLE, "report.html": PAGE}
Outcomes = dict[Run, Outcome]
Parts = dict[tuple[int, int, int], EpisodicDataModule]
"""The data of each number of shots, seed and fold."""


def compare(
    data: EpisodicDataModule,
    methods: str | Sequence[str] | Mapping[str, Any] = candidates.DEFAULT,
    *,
    score_column: str | int | Sequence[str | int] | Mapping[Any, str | int] | None = None,
    estimator: Any = None,
    criterion: Criterion = "demographic_parity",
    capacity: float | None = None,
    shots: int | Sequence[int] | None = None,
    folds: int = 3,
    folds_run: int | None = None,
    seeds: int | Sequence[int] | None = None,
    steps: int = 1000,
    grid: Sequence[float] = GRID,
    out: str | Path | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    wandb_project: str | None = None,
) -> pd.DataFrame:
    """Compare methods and simple rivals on tasks that none of them saw, by cross-validation over tasks.

    All get the same draws: a labelled support, half of the task's other rows without labels, and the rest to be
    scored. The result has a row for each method and number of shots, and ``attrs["finding"]`` says what it shows.

    Args:
        data: The table and its roles. Its test_tasks and unlabelled are not used.
        methods: Class names, FMAML-opportunity, PDFM+FairBatch, or all. Or a dict from names to functions that build
            a model, for methods of your own. The rivals always take part.
        score_column: Your own model's scores, as `TaskCorrection` takes them. It takes part as it is, with thresholds
            fitted at each task, and with the correction.
        estimator: The same for a model that is trained here, on each fold's earlier tasks.
        criterion: The gap by which all are judged. DecisionPDFM, FairBatch and the fair rivals aim to close it.
        capacity: Every method selects this share of each task's scored rows: those that it ranks highest.
        shots: One number of shots or several. By default the data's.
        folds: How many parts the tasks are divided into.
        folds_run: Test on only so many of those parts, for each seed.
        seeds: One seed or several. By default the data's.
        steps: Training steps of a run.
        grid: The fixed weights to choose from on validation tasks, at the number of shots nearest to 10.
        out: A folder for results.csv, tasks.csv and report.html. A second call goes on from the runs in it.
        overwrite: Replace files of those names that no comparison wrote.
        workers: Processes. By default one for each core.
        wandb_project: Also log the runs to this W&B project, as one group.
    """
    if not isinstance(data, EpisodicDataModule):
        raise InputError(f"compare takes an EpisodicDataModule, but got a {type(data).__name__}.")
    aim = Aim.checked(criterion, Aim.max_gap, None, False, capacity, Aim.miss_cost)
    sizes = list(dict.fromkeys(as_list(shots) or [data.shots]))
    seeds = list(dict.fromkeys(as_list(seeds) or [data.seed]))
    folds_run = folds if folds_run is None else folds_run
    check_counts(2, folds=folds)
    check_counts(1, folds_run=folds_run, steps=steps, workers=1 if workers is None else workers)
    if not len(grid) or folds_run > folds:
        raise InputError(f"grid={list(grid)} must hold a weight, and folds_run={folds_run} be at most folds={folds}.")
    for size, seed, weight in itertools.product(sizes, seeds, grid):
        check_counts(1, shots=size)
        check_counts(0, seeds=seed)
        check_amounts(grid=weight)
    if wandb_project is not None:
        tracking.require_wandb()
    if out is not None:
        for name, kind in _FILES.items():
            kind.check(Path(out, name), overwrite)
    data.prepare_data()
    if data.task_table.splits_are_fixed:
        raise InputError("compare divides tasks anew, but N-way episodes share items. Use Trainer.test on each model.")
    label_type = data.task_table.labels
    aim = aim.for_label(label_type)
    entered = candidates.entrants(methods, label_type)
    tuned = [name for name, entrant in entered.items() if isinstance(entrant, Candidate) and entrant.weight_argument]
    parts = _parts(data, sizes, seeds, folds, folds_run)
    first = next(iter(parts.values()))
    if tuned and not len(first.task_set.of("val")):
        raise InputError("Fixed weights are chosen on validation tasks, but val_tasks holds none. Give it some.")

    if score_column is not None or estimator is not None:
        model = {"score_column": score_column, "estimator": estimator}
        entered |= your_model.entrants_of(model, first.with_settings(check=data.check))

    built_in = [name for name, entrant in entered.items() if candidates.is_built_in(name, entrant)]
    runs_folder = None if out is None else Path(out) / "runs"
    cache = RunCache(runs_folder, fingerprint(first, folds, steps, aim.to_plain()), built_in)
    tuned_at = min(sizes, key=lambda size: abs(size - 10))
    planned = [Run(name, *part) for name in entered for part in parts]
    searches = {
        run: [replace(run, shots=tuned_at, weight=float(weight)) for weight in grid]
        for run in planned
        if run.method in tuned
    }
    outcomes, sweep = _Runner(parts, entered, steps, aim, cache, workers).run_all(planned, searches, label_type)
    for run, outcome in (sweep | outcomes).items():
        if "error" in outcome:
            warn(f"The run {run} failed: {outcome['error']}")

    needing_group = [name for name, entrant in entered.items() if entrant.needs_group]
    results = tabulate(outcomes, needing_group, label_type, criterion)
    untested = int((~can_be_judged(data.task_table.counts)).sum())
    main_results = results[results["shots"] == tuned_at]
    results.attrs["finding"] = finding(main_results, untested, _untested_groups(parts), criterion, label_type)
    if out is not None:
        tasks = records_of(outcomes, "test")
        settings = {"shots": tuned_at, "folds": folds, "folds_run": folds_run, "seeds": seeds, "steps": steps}
        settings |= {"criterion": criterion, "capacity": aim.capacity}
        summaries = {name: entrant.summary for name, entrant in entered.items()}
        page = render_report(results, tasks, records_of(sweep, "val"), first, settings, summaries)
        shown_tasks = hide_small_tasks(tasks.set_index("task", drop=False), data, criterion)
        contents = {
            "results.csv": as_csv(hide_small_worst_tasks(results, data, criterion)),
            "tasks.csv": as_csv(shown_tasks.assign(weight=tasks["weight"].to_numpy())),
            "report.html": page,
        }
        write_together({Path(out, name): content for name, content in contents.items()})
    if wandb_project is not None:
        _log_runs(wandb_project, f"compare-{cache.key[:8]}", outcomes, data, criterion, out)
    return results


def _log_runs(
    project: str, group: str, outcomes: Outcomes, data: EpisodicDataModule, criterion: str, out: str | Path | None
) -> None:
    """Log each run that has test figures to W&B."""
    label_type = data.task_table.labels
    runs = []
    for run, outcome in outcomes.items():
        if "test" in outcome:
            tasks = pd.DataFrame(outcome["test"]).set_index("task")
            config = vars(run) | {"table": name_of_table(data)}
            runs.append((str(run), config, summarise(tasks, label_type), hide_small_tasks(tasks, data, criterion)))
    tracking.log_comparison(project, group, runs, out, label_type.measures[0], GAP_NAMES[criterion])


def _parts(data: EpisodicDataModule, sizes: list[int], seeds: list[int], folds: int, folds_run: int) -> Parts:
    parts = {}
    for size, seed in itertools.product(sizes, seeds):
        for number, fold in enumerate(itertools.islice(protocol.folds(data, folds, seed, shots=size), folds_run)):
            fold.setup("fit")
            # The table has passed its checks. A rule that a fit would refuse is a result to report.
            fold.check = False
            parts[size, seed, number] = fold
    return parts


def _untested_groups(parts: Parts) -> list[object]:
    table = next(iter(parts.values())).task_table
    rows = table.counts[[task for part in parts.values() for task in part.task_set.of("test")]].sum((0, 1))
    return [name for name, count in zip(table.groups.names, rows, strict=True) if not count]


@dataclass(frozen=True)
class _Runner:
    """Executes runs on several processes, unless the cache has them."""

    parts: Parts
    entered: Entrants
    steps: int
    aim: Aim
    cache: RunCache
    workers: int | None

    def run_all(
        self, planned: list[Run], searches: dict[Run, list[Run]], label_type: LabelType
    ) -> tuple[Outcomes, Outcomes]:
        """Return the outcomes of the planned runs, with their chosen weights, and those of the search for them."""
        trials = list(dict.fromkeys(itertools.chain(*searches.values())))
        total = len(trials) + sum(run not in searches or run.shots != searches[run][0].shots for run in planned)
        with tqdm(total=total, desc="Runs", unit="run", smoothing=0) as bar:
            done = self._finish([run for run in planned if run not in searches] + trials, bar)
            weights = {}
            for run, tried in searches.items():
                weights[run] = choose_weight({trial: done[trial] for trial in tried}, label_type)
                if weights[run] is None:
                    # Every weight failed, so the run is reported with the first of those errors.
                    done[run] = done[tried[0]]
            final = [replace(run, weight=weights.get(run)) for run in planned]
            done |= self._finish([run for run in final if run not in done], bar)
        return {run: done[run] for run in final}, {run: done[run] for run in trials}

    def _finish(self, runs: list[Run], bar: tqdm) -> Outcomes:
        done = {run: outcome for run in runs if (outcome := self.cache.get(run))}
        # Kept runs leave the total, so that they do not distort the time left.
        bar.total -= len(done)
        calls = []
        for run in runs:
            if run not in done:
                data = self.parts[run.shots, run.seed, run.fold]
                calls.append(joblib.delayed(execute)(run, self.entered[run.method], data, self.steps, self.aim))
        workers = (self.workers or -1) if calls else 1
        pool = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        with warnings.catch_warnings():
            # joblib replaces a worker that has grown, between two runs, and loses none.
            warnings.filterwarnings("ignore", message="A worker stopped while some jobs")
            for run, outcome in pool(calls):
                self.cache.put(run, outcome)
                done[run] = outcome
                bar.update()
        return done
