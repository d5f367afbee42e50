"""The page on which to choose a bound, in people per 1,000, for a reader who is no statistician."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta import pages
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.core.codebook import normalise
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.errors import as_amount
from lightning_fairmeta.reporting import plots
from lightning_fairmeta.serving.changes import figure_names, largest_changes
from lightning_fairmeta.serving.review import Review

_PEOPLE = 1000
_LARGEST_CHANGES = 5
# Where a gap could be this much wider than its estimate, neighbouring bounds cannot be told apart.
_ROUGH = 0.05
_LINES = {False: "Without the group at prediction", True: "With the group at prediction"}


def write_tradeoff(path: str | PathLike[str], curve: pd.DataFrame, review: Review, aim: Aim) -> None:
    """Write a fit's `tradeoff` and its `Review` as one HTML file. ``aim`` is the fit's own."""
    schema = review.schema
    label_type = schema.label_type
    points = _points(curve, aim, review)
    fitted_line = points[points["group_aware"] == review.group_aware]
    if label_type.is_amount:
        axes = ("Difference between the groups' mean predictions (less is fairer)", "Typical error (less is better)")
    else:
        axes = ("Difference between the groups, per 1,000 people (less is fairer)", "Right decisions per 1,000 people")

    before, after = figure_names(label_type)
    scale = 1 if label_type.is_amount else _PEOPLE
    changes = review.changes.assign(before=review.changes[before] * scale, after=review.changes[after] * scale)
    is_protected = changes["column"].map(normalise).isin(list(map(normalise, schema.sensitive)))
    largest = largest_changes(changes[~is_protected], label_type, _LARGEST_CHANGES)
    has_fallen = largest["after"] < largest["before"]
    page = pages.render(
        "tradeoff",
        aim=aim,
        label_type=label_type,
        sensitive=schema.sensitive,
        shown=as_amount if label_type.is_amount else "{:z,.0f}".format,
        plot=plots.as_address(plots.cost_of_bounds(points, *axes)),
        lines={name: line.to_dict("records") for name, line in points.groupby("line", sort=False)},
        chosen=fitted_line[fitted_line["chosen"]].iloc[0].to_dict(),
        unbounded=fitted_line.iloc[-1].to_dict(),
        is_rough=bool((curve["gap_high"] - curve["gap"]).max() > _ROUGH),
        proxies=None if review.proxies is None else review.proxies.to_dict(),
        protected=changes[is_protected].to_dict("records"),
        falls=largest[has_fallen].to_dict("records"),
        rises=largest[~has_fallen].to_dict("records"),
        changes=changes.to_dict("records"),
    )
    with atomic_write(Path(path)) as file:
        file.write(page)


def _points(curve: pd.DataFrame, aim: Aim, review: Review) -> pd.DataFrame:
    """Return the curve in people per 1,000, or for a number in the label's unit."""
    label_type = review.schema.label_type
    name = "max_gap" if aim.min_ratio is None else "min_ratio"
    is_unbounded = curve[name] == (math.inf if aim.min_ratio is None else 0)
    gap_scale = label_type.unit if label_type.is_amount else _PEOPLE
    scale = 1 if label_type.is_amount else _PEOPLE
    written = as_amount if label_type.is_amount else "{:g}".format
    bounds = curve[name].map("ratio {:g}".format) if aim.min_ratio else (curve[name] * gap_scale).map(written)
    figures: dict[str, Any] = {
        "line": curve["group_aware"].map(_LINES),
        "setting": curve[name].map(f"{name}={{:g}}".format).mask(is_unbounded, ""),
        "bound": bounds.mask(is_unbounded, "no bound"),
        "chosen": (curve[name] == getattr(aim, name)) & (curve["group_aware"] == review.group_aware),
        "gap": curve["gap"] * gap_scale,
        "gap_high": curve["gap_high"] * gap_scale,
        "quality": curve[label_type.measures[0]] * scale,
    }
    figures |= {column: curve[column] * scale for column in ("changed", "selected", "missed") if column in curve}
    return curve.assign(**figures)
