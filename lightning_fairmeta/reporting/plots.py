"""The plots. They use no global state of matplotlib's, and draw names as plain text."""

import base64
import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font, ttfFontProperty

from lightning_fairmeta.outputs import FileKind
from lightning_fairmeta.processes import GLOBAL_SETTINGS

PICTURE = FileKind("a report's plot", ".PNG.{,40}pHYs\0\0\x13")
"""What `as_png` draws names no software, so its resolution of 130 dpi follows the size at once."""
_MARKERS = "osD^vP*X"
_COLOURS = (*colormaps["tab10"](range(10)), "black", "goldenrod", "darkslateblue", "lightcoral", "lime", "navy", "tan")
_LABELS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "rmse": "RMSE (lower is better)",
    "correlation": "Correlation with the label",
    "true_gap": "True gap (lower is fairer)",
    "parity_gap": "Measured parity gap (lower is fairer)",
    "opportunity_gap": "Measured opportunity gap (lower is fairer)",
    "odds_gap": "Measured odds gap (lower is fairer)",
    "cons": "Consistency (higher is fairer)",
    "dbc": "Covariance (lower is fairer)",
    "loss": "Validation loss",
}
_MOST_TASKS = 30
# As a share of an axis, about the height of a label and its distance from its point.
_LABEL_DISTANCE = 0.1


def _figure(columns: int, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, height), layout="constrained")
    axes = list(figure.subplots(1, columns, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def _style(method: str, methods: Sequence[str]) -> dict[str, Any]:
    place = list(methods).index(method)
    # No two share a colour: the constant's perfect line must not pass for a method's.
    return {"color": _COLOURS[place % len(_COLOURS)], "marker": _MARKERS[place % len(_MARKERS)], "label": method}


def _legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def _bars(rows: pd.DataFrame, measure: str) -> np.ndarray:
    return np.nan_to_num([rows[measure] - rows[f"{measure}_low"], rows[f"{measure}_high"] - rows[measure]]).clip(0)


def _short(name: object) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= 40 else f"{text[:39]}…"


def _as_names(names: Iterable[object]) -> dict[str, Any]:
    """Return the style of text that is drawn as it stands, with those of this machine's fonts that its letters need."""
    lacking = {ord(letter) for name in names for letter in _short(name)}
    families = []
    for font in [ttfFontProperty(get_font(findfont("DejaVu Sans"))), *fontManager.ttflist]:
        if lacking and font.style == "normal" and not font.name.startswith("Last Resort") and Path(font.fname).exists():
            found = lacking.intersection(get_font(font.fname).get_charmap())
            if found:
                lacking -= found
                families.append(font.name)
    return {"parse_math": False, "family": [*families, "sans-serif"]}


def _note_tasks_without_gap(axes: Axes, gaps: pd.Series) -> None:
    if lacking := gaps.isna().sum():
        axes.set_title(f"{lacking:,} of {len(gaps):,} tasks have no gap to show", loc="left", fontsize=10)


def accuracy_against_gap(results: pd.DataFrame, methods: Sequence[str], measures: Sequence[str]) -> Figure:
    """Plot each method with its intervals."""
    figure, axes = _figure(2)
    for panel, measure in zip(axes, measures, strict=True):
        for method, rows in results.groupby("method", sort=False):
            errors = _bars(rows, measure), _bars(rows, "true_gap")
            style = _style(method, methods)
            panel.errorbar(rows["true_gap"], rows[measure], *errors, ls="", elinewidth=0.7, ms=8, **style)
        panel.set(xlabel=_LABELS["true_gap"], ylabel=_LABELS[measure])
    return _legend(figure)


def against_shots(results: pd.DataFrame, methods: Sequence[str], gap: str) -> Figure:
    """Plot the measured gap and the consistency against the labelled rows, as the paper's Figure 2 does."""
    figure, axes = _figure(2)
    for panel, measure in zip(axes, (gap, "cons"), strict=True):
        for method, rows in results.sort_values("shots", kind="stable").groupby("method", sort=False):
            style = _style(method, methods)
            panel.errorbar(2 * rows["shots"], rows[measure], _bars(rows, measure), elinewidth=0.7, **style)
        panel.set(xlabel="Labelled rows", ylabel=_LABELS[measure], xticks=2 * results["shots"].unique())
    return _legend(figure)


def weight_sweep(sweep: pd.DataFrame, methods: Sequence[str], gap: str) -> Figure:
    """Plot loss against fairness on the validation tasks as the fixed weight grows, as the paper's Figure 3 does."""
    figure, axes = _figure(2)
    for panel, measure in zip(axes, ("dbc", gap), strict=True):
        for method, rows in sweep.groupby("method", sort=False):
            means = rows.groupby("weight")[[measure, "loss"]].mean()
            panel.plot(means[measure], means["loss"], **_style(method, methods))
            panel.annotate(
                f"{means.index[-1]:g}", tuple(means.iloc[-1]), (4, 4), textcoords="offset points", fontsize=8
            )
        panel.set(xlabel=_LABELS[measure], ylabel=_LABELS["loss"], yscale="log")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("{x:g}")
    return _legend(figure)


def task_gaps(gaps: pd.DataFrame, methods: Sequence[str], gap: str = "parity_gap") -> Figure:
    """Plot each task's gap, from a table of tasks by methods. The first method's worst tasks come first."""
    worst = gaps.sort_values(list(gaps.columns[:1]), ascending=False).head(_MOST_TASKS)
    figure, (axes,) = _figure(1, height=max(2.5, 1 + 0.24 * len(worst)))
    for method in worst:
        axes.plot(worst[method], range(len(worst)), linestyle="", **_style(method, methods))
    axes.set_yticks(range(len(worst)), map(_short, worst.index), **_as_names(worst.index))
    axes.set(xlabel=_LABELS[gap], ylim=(len(worst) - 0.5, -0.5))
    _note_tasks_without_gap(axes, gaps.max(axis=1))
    return _legend(figure)


def trade_off(tasks: pd.DataFrame, measure: str = "accuracy", gap: str = "parity_gap") -> Figure:
    """Plot one model's accuracy against its gap, with a point for each task and the worst named."""
    figure, (axes,) = _figure(1)
    axes.scatter(tasks[gap], tasks[measure])
    for name, task in tasks.dropna(subset=gap).nlargest(5, gap).iterrows():
        point = (task[gap], task[measure])
        axes.annotate(_short(name), point, xytext=(4, 4), textcoords="offset points", **_as_names([name]))
    axes.set(xlabel=_LABELS[gap], ylabel=_LABELS[measure])
    _note_tasks_without_gap(axes, tasks[gap])
    return figure


def cost_of_bounds(points: pd.DataFrame, x_label: str, y_label: str) -> Figure:
    """Plot each ``line`` of ``quality`` against ``gap``, with a bar to ``gap_high``.

    Each point is labelled with its ``bound``, and the ``chosen`` one has a ring.
    """
    figure, (axes,) = _figure(1, height=4.4)
    names = list(points["line"].unique())
    spans = points[["gap", "quality"]].max() - points[["gap", "quality"]].min()
    measured = points.dropna(subset="gap")
    for name, line in measured.groupby("line", sort=False):
        style = _style(str(name), names)
        axes.plot(line["gap"], line["quality"], **style)
        axes.hlines(line["quality"], line["gap"], line["gap_high"], colors=style["color"], alpha=0.2, linewidth=3)
        other = measured[measured["line"] != name].sort_values("gap")
        # Bounds that give nearly the same result share one label.
        steps = (line[["gap", "quality"]].diff().abs() / spans).max(axis=1)
        for _, alike in line.groupby((steps > _LABEL_DISTANCE).cumsum()):
            text = " to ".join(dict.fromkeys(alike["bound"].iloc[[0, -1]]))
            gap, quality = alike[["gap", "quality"]].mean()
            # A label goes on the side away from the other line. Where the two meet, the first has it.
            height = quality - np.interp(gap, other["gap"], other["quality"]) if len(other) else 0
            if height == 0 and name != names[0]:
                continue
            offset = (0, 11 if height > 0 else -18)
            axes.annotate(text, (gap, quality), offset, textcoords="offset points", color=style["color"], ha="center")
    chosen = points[points["chosen"]]
    axes.scatter(chosen["gap"], chosen["quality"], s=240, facecolors="none", edgecolors="black", zorder=3)
    axes.margins(0.14)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _drawn(figure: Figure, **options: Any) -> bytes:
    buffer = io.BytesIO()
    with GLOBAL_SETTINGS, warnings.catch_warnings(), rc_context({"svg.fonttype": "none", "svg.hashsalt": "fairmeta"}):
        # An SVG leaves its letters to the browser's fonts, and a PNG has a table of the names beside it.
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(buffer, **options)
    return buffer.getvalue()


def as_png(figure: Figure) -> bytes:
    """Return a figure as a PNG file's bytes."""
    return _drawn(figure, format="png", dpi=130, metadata={"Software": None})


def as_address(figure: Figure) -> str:
    """Return a figure as the ``src`` of an image that needs no other file."""
    drawing = _drawn(figure, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing).decode()}"
