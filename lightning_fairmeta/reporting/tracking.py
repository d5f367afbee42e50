"""All that touches W&B. It is imported only inside these functions, so the package works without it."""

import io
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta._lightning import is_one_of
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.errors import InputError, in_words, warn
from lightning_fairmeta.methods.figures import logged_key
from lightning_fairmeta.reporting import panels, plots

_VIEW = "nw-fairmeta-v"
"""The name in the dashboard's address, by which it is found again."""
_MOST_RUNS = 500


def require_wandb(module: str = "wandb") -> None:
    """Refuse early what would fail for lack of the extra."""
    if find_spec(module) is None:
        raise InputError(f"This needs {module}. Install lightning-fairmeta with its extra 'wandb'.")


def is_wandb(logger: object) -> bool:
    """Say whether a logger is the WandbLogger of either Lightning package."""
    return is_one_of(logger, "WandbLogger")


def _in_parts(key: str, table: pd.DataFrame, most_rows: int) -> dict[str, pd.DataFrame]:
    """Return a table under its key or, where W&B would drop its last rows, its parts under numbered keys."""
    starts = range(0, len(table), most_rows)
    if len(starts) <= 1:
        return {key: table}
    return {
        f"{key}_part_{number}_of_{len(starts)}": table.iloc[start : start + most_rows]
        for number, start in enumerate(starts, 1)
    }


def _as_tables(key: str, table: pd.DataFrame) -> dict[str, Any]:
    import wandb

    parts = _in_parts(key, table, wandb.Table.MAX_ARTIFACT_ROWS)
    return {name: wandb.Table(dataframe=part) for name, part in parts.items()}


def log_tasks(run: Any, prefix: str, tasks: pd.DataFrame, pictures: dict[str, bytes]) -> None:
    """Log a table of tasks and some PNG images."""
    import wandb
    from PIL import Image

    tables = _as_tables(f"{prefix}/tasks", tasks.reset_index().astype({"task": str}))
    images = {f"{prefix}/{name}": wandb.Image(Image.open(io.BytesIO(png))) for name, png in pictures.items()}
    run.log(tables | images)


def log_audit(run: Any, prefix: str, audit: Audit) -> None:
    """Log an audit's tables, its page and, over time, its curves."""
    import wandb

    # The groups of one column may be numbers, and those of another words.
    tables = {
        name: table.astype(dict.fromkeys({"task", "group", "class"} & {*table}, str))
        for name, table in audit.tables.items()
    }
    logged: dict[str, Any] = {}
    for name, table in tables.items():
        logged |= _as_tables(f"{prefix}/{name}", table.astype(dict.fromkeys(table.select_dtypes("Int64"), float)))
    if "periods" in tables:
        for (attribute, figure), curves in _curves(audit.redacted.periods).items():
            title = f"{in_words(figure).capitalize()}, by {attribute}"
            # A chart has the lower of W&B's two limits.
            for key, part in _in_parts(f"{prefix}/{figure}/{attribute}", curves, wandb.Table.MAX_ROWS).items():
                logged[key] = wandb.plot.line(wandb.Table(dataframe=part), "period_number", figure, "task", title)
    run.log(logged | {f"{prefix}/page": wandb.Html(io.StringIO(audit.page().decode()), inject=False)})


def _curves(periods: pd.DataFrame) -> dict[tuple[Any, str], pd.DataFrame]:
    """Return the points of the page's plots and of the selected share, by attribute and figure."""
    numbered = periods.assign(period_number=pd.factorize(periods["period"])[0] + 1).astype({"task": str})
    return {
        (attribute, figure): rows[["period_number", figure, "task", "period", "direction"]].dropna()
        for attribute, rows in numbered.groupby("attribute", sort=False)
        for figure in numbered.filter(["signed_gap", "total_signed_gap", "selected_share"])
    }


def log_checkpoint(run: Any, path: Path) -> None:
    """Log a checkpoint as the next version of the run's model."""
    import wandb

    artifact = wandb.Artifact(f"model-{run.id}", type="model")
    artifact.add_file(str(path), name="model.ckpt")
    run.log_artifact(artifact)


def log_comparison(
    project: str,
    group: str,
    runs: Iterable[tuple[str, dict[str, Any], dict[str, float], pd.DataFrame]],
    folder: str | Path | None,
    measure: str,
    gap: str,
) -> None:
    """Log each run's name, settings, test figures and table of tasks, as one group."""
    import wandb

    quiet = wandb.Settings(silent=True, console="off")
    for name, settings, figures, tasks in runs:
        place = {"project": project, "group": group, "name": name, "dir": folder}
        with wandb.init(config=settings, settings=quiet, reinit="create_new", **place) as run:  # type: ignore[arg-type]
            run.log({logged_key("test", key): value for key, value in figures.items()})
            log_tasks(run, "test", tasks, {"trade_off": plots.as_png(plots.trade_off(tasks, measure, gap))})


def build_workspace(entity: str, project: str, logged: Collection[str] = panels.KEYS_OF_A_PLAIN_FIT) -> Any:
    """Return a workspace with the panels that these keys fill, which takes no server."""
    from wandb_workspaces import workspaces

    sections = [
        workspaces.Section(name=name, panels=list(map(_drawn, filled)), is_open=True)
        for name, filled in panels.filled_by(logged).items()
    ]
    workspace = workspaces.Workspace(entity=entity, project=project, name="Fairness", sections=sections)
    workspace._internal_name = _VIEW  # noqa: SLF001 (no argument sets it)
    return workspace


def _drawn(panel: panels.Panel) -> Any:
    from wandb_workspaces.reports import v2 as reports

    step = "trainer/global_step"
    keys: list[Any] = list(panel.keys)
    match panel.kind:
        case "curves":
            return reports.LinePlot(title=panel.title, x=step, y=keys)
        case "cells":
            return reports.LinePlot(title=panel.title, x=step, metric_regex=keys[0])
        case "bars":
            return reports.BarPlot(title=panel.title, metrics=keys)
        case "scatter":
            return reports.ScatterPlot(title=panel.title, x=keys[0], y=keys[1])
        case "table":
            return reports.WeavePanelSummaryTable(table_name=keys[0])
        case "media":
            return reports.MediaBrowser(title=panel.title, media_keys=keys)


def save_workspace(entity: str | None, project: str) -> str:
    """Create or update the workspace for a project's runs on the user's W&B server, and return its address."""
    require_wandb("wandb_workspaces")
    import wandb

    if wandb.Settings().mode != "online" or wandb.env.is_offline():
        raise InputError("W&B is offline, and a workspace lives on its server. Unset WANDB_MODE.")
    try:
        api = wandb.Api()
        entity = entity or api.settings["entity"] or api.default_entity
        logged = _logged_keys(api, f"{entity}/{project}")
        if not panels.filled_by(logged):
            warn(f"{entity}/{project} has no run of this package yet. Run this again after a fit, to match its keys.")
            logged = panels.KEYS_OF_A_PLAIN_FIT
        return str(_merged_with_saved(build_workspace(str(entity), project, logged)).save().url)
    except Exception as error:
        # Not all of W&B's errors descend from wandb.Error, and which ones a server causes differs by version.
        raise InputError(f"W&B did not save the workspace: {str(error).strip()}") from error


def _logged_keys(api: Any, path: str) -> set[str]:
    """Return the keys that have a value in any of the project's newest runs."""
    # Where wandb has this option, each run's summary would otherwise take a request of its own.
    options = {"lazy": False} if "lazy" in signature(api.runs).parameters else {}
    try:
        runs = list(islice(api.runs(path, order="-created_at", **options), _MOST_RUNS))
    except ValueError as error:
        if "Could not find project" not in str(error):
            raise
        return set()
    return {key for run in runs for key, value in run.summary_metrics.items() if str(value).lower() != "nan"}


def _merged_with_saved(workspace: Any) -> Any:
    """Put a workspace's sections into the saved one, if any. That keeps the user's filters, groups and sections."""
    try:
        saved = workspace.from_url(workspace.url)
    except ValueError as error:
        if "not found" not in str(error):
            raise
        return workspace
    saved.sections = workspace.sections + [section for section in saved.sections if section.name not in panels.SECTIONS]
    return saved
