"""All that touches W&B. It is imported only inside these functions, so the package works without it."""

import io
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta._lightning import is_one_of
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.errors import InputError, in_words
from lightning_fairmeta.reporting import plots

CURVES = {
    "Training": [["train/loss", "val/loss"], ["train/violation"], ["train/multiplier"]],
    "Validation": [
        ["val/accuracy", "val/balanced_accuracy"],
        ["val/true_gap", "val/true_gap_high", "val/guarded_gap"],
        ["val/parity_gap", "val/opportunity_gap", "val/odds_gap"],
        ["val/constant", "val/selection_rate"],
        ["val/tasks_without_true_gap", "val/groups_without_true_gap"],
        ["val/cons"],
    ],
    "Regression": [["val/rmse"], ["val/correlation"], ["val/distribution_gap"]],
    "FairBatch": [["fairbatch/parity_gap", "fairbatch/opportunity_gap", "fairbatch/odds_gap"]],
}
SHARES = "fairbatch/share/.*"
TASKS = "test/tasks"
PICTURES = ("test/trade_off", "test/task_gaps")
TRADE_OFF = ("test/guarded_gap", "test/accuracy")


def require_wandb(module: str = "wandb") -> None:
    """Refuse early what would fail for lack of the extra."""
    if find_spec(module) is None:
        raise InputError(f"This needs {module}. Install lightning-fairmeta with its extra 'wandb'.")


def is_wandb(logger: object) -> bool:
    """Say whether a logger is the WandbLogger of either Lightning package."""
    return is_one_of(logger, "WandbLogger")


def log_tasks(run: Any, prefix: str, tasks: pd.DataFrame, pictures: dict[str, bytes]) -> None:
    """Log a table of tasks and some PNG images."""
    import wandb
    from PIL import Image

    table = wandb.Table(dataframe=tasks.reset_index().astype({"task": str}))
    images = {f"{prefix}/{name}": wandb.Image(Image.open(io.BytesIO(png))) for name, png in pictures.items()}
    run.log({f"{prefix}/tasks": table, **images})


def log_audit(run: Any, prefix: str, audit: Audit) -> None:
    """Log an audit's tables, its page and, over time, its curves."""
    import wandb

    # The groups of one column may be numbers, and those of another words.
    tables = {
        name: table.astype(dict.fromkeys({"task", "group", "class"} & {*table}, str))
        for name, table in audit.tables.items()
    }
    logged: dict[str, Any] = {
        f"{prefix}/{name}": wandb.Table(dataframe=table.astype(dict.fromkeys(table.select_dtypes("Int64"), float)))
        for name, table in tables.items()
    }
    if "periods" in tables:
        for (attribute, figure), curves in _curves(audit.redacted.periods).items():
            title = f"{in_words(figure).capitalize()}, by {attribute}"
            chart = wandb.plot.line(wandb.Table(dataframe=curves), "period_number", figure, "task", title)
            logged[f"{prefix}/{figure}/{attribute}"] = chart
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
            run.log({f"test/{key}": value for key, value in figures.items()})
            log_tasks(run, "test", tasks, {"trade_off": plots.as_png(plots.trade_off(tasks, measure, gap))})


def build_workspace(entity: str, project: str) -> Any:
    """Return the workspace, which takes no server."""
    require_wandb("wandb_workspaces")
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports import v2 as reports

    step = "trainer/global_step"
    sections: dict[str, list[Any]] = {
        name: [reports.LinePlot(x=step, y=list(keys)) for keys in curves] for name, curves in CURVES.items()
    }
    sections["FairBatch"].append(reports.LinePlot(x=step, title="Each cell's share of a batch", metric_regex=SHARES))
    sections["Unseen tasks"] = [
        reports.ScatterPlot(title="Accuracy against the gap", x=TRADE_OFF[0], y=TRADE_OFF[1]),
        reports.WeavePanelSummaryTable(table_name=TASKS),
        *(reports.MediaBrowser(media_keys=[key]) for key in PICTURES),
    ]
    panels = [workspaces.Section(name=name, panels=contents, is_open=True) for name, contents in sections.items()]
    return workspaces.Workspace(entity=entity, project=project, name="Fairness", sections=panels)


def _is_offline() -> bool:
    import wandb

    return wandb.Settings().mode != "online" or wandb.env.is_offline()


def save_workspace(entity: str, project: str) -> str:
    """Create the workspace on the user's W&B server, and return its address."""
    workspace = build_workspace(entity, project)
    if _is_offline():
        raise InputError("W&B is offline, and a workspace lives on its server. Unset WANDB_MODE.")
    try:
        return str(workspace.save().url)
    except Exception as error:
        # Not all of W&B's errors descend from wandb.Error, and which ones a server causes differs by version.
        raise InputError(f"W&B did not save the workspace: {error}") from error
