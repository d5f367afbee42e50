"""The tables that an audit shows: the figures of the groups that are not hidden, beside the verdicts of everybody.

The rows are judged again without the hidden groups. So no gap, total, interval or caution can give those away.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.figures import Tables
from lightning_fairmeta.auditing.rows import Attribute, CountedRows
from lightning_fairmeta.auditing.suppression import NOTHING_HIDDEN, Hidden, cell_keys, count_people_by, suppress
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.judge import NOT_MET
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.labels import LabelType, NumberLabel
from lightning_fairmeta.labels.numbers import robust_spread

# These cautions give no group's figure, and would be false of the rows that are left. They come from the whole audit.
_OF_ALL_ROWS = {
    "nothing_to_compare",
    "lacks_group",
    "small_groups",
    "absent_groups",
    "spellings_differ",
    "mostly_uncompared",
    "partly_uncompared",
    "task_not_met",
    "task_unfit",
    "recent_not_met",
}
_NAME_COLUMNS = ["task", "attribute", "group", "class", "too_small"]
# With all its digits, a weighted sum of a few whole numbers would tell each of them.
_DECIMALS_OF_A_POOL = 3


@dataclass(frozen=True)
class Redaction:
    """What one attribute hides: all of some groups, and the labels of some more, which have too few of one label."""

    attribute: Attribute
    groups: Hidden
    labels: Hidden
    min_cell: int

    def tables(self, whole: Tables, judge: Callable[[Attribute], Tables], in_new_unit: bool, criterion: str) -> Tables:
        """Return the tables to show, given those of all rows and the function that made them."""

        def judged_without(groups: np.ndarray, labels: np.ndarray) -> Tables:
            if len(groups) or len(labels) or in_new_unit:
                return judge(self.attribute.without(groups, labels))
            return whole

        left = judged_without(self.groups.at_tasks, self.labels.at_tasks)
        if left is whole:
            return whole
        about_tasks = self._cautions(self.groups.at_tasks, self.labels.at_tasks, len(whole.tasks))
        tasks = _with_verdicts_of(whole.tasks, left.tasks, about_tasks, criterion)
        groups = self._with_hidden_groups(whole.groups, left.groups)
        if len(tasks) == 1:
            return Tables(groups, tasks, tasks.copy(), left.periods)

        is_pooled = any(len(hidden.overall) < len(hidden.at_tasks) for hidden in (self.groups, self.labels))
        overall = left.overall
        if is_pooled:
            overall = judged_without(self.groups.overall, self.labels.overall).overall.round(_DECIMALS_OF_A_POOL)
        of_any_task = self._cautions(self.groups.overall, self.labels.overall, len(tasks))
        about_all = list({caution.code: caution for found in of_any_task for caution in found}.values())
        overall = _with_verdicts_of(whole.overall, overall, [about_all], criterion)
        overall["cautions"] = [[caution for caution in overall["cautions"][0] if _is_told_by(caution, tasks)]]
        return Tables(groups, tasks, overall, left.periods)

    def _cautions(self, groups: np.ndarray, labels: np.ndarray, num_tasks: int) -> list[list[Caution]]:
        """Say at each task what is hidden."""
        cells = self.attribute.cells
        unknown = self.attribute.unknown
        known_keys = cell_keys(cells["task"], cells["group"])
        concerned = {
            "hidden_groups": cells["task"][np.isin(known_keys, groups)],
            "hidden_labels": cells["task"][np.isin(known_keys, np.setdiff1d(labels, groups))],
            "hidden_unknown": unknown["task"][np.isin(cell_keys(unknown["task"], -1 - unknown["group"]), groups)],
        }
        cautions: list[list[Caution]] = [[] for _ in range(num_tasks)]
        for code, tasks in concerned.items():
            for task in tasks.unique():
                cautions[task].append(Caution.of(code, least=self.min_cell))
        return cautions

    def _with_hidden_groups(self, whole: pd.DataFrame, left: pd.DataFrame) -> pd.DataFrame:
        """Give each hidden group a row with its name alone."""
        keys = cell_keys(whole["task"], whole.index)
        whole = whole.reset_index(drop=True)
        left = left.astype(dict.fromkeys(left.select_dtypes("integer"), "Int64"))
        shown = left.set_axis(whole.index[~np.isin(keys, self.groups.at_tasks)]).reindex(whole.index)
        shown.loc[np.isin(keys, self.labels.at_tasks), "labelled_rows":] = np.nan
        return shown.assign(**whole.filter(_NAME_COLUMNS))


def find_redactions(rows: CountedRows, attributes: Sequence[Attribute]) -> Iterator[Redaction]:
    """Decide what each attribute hides. An error rate is of the people with one label, so those must be enough too."""
    cells = rows.cells
    decided = cells["decision"].notna().to_numpy()
    labelled = decided & cells["label"].notna().to_numpy()

    def hidden_among(chosen: np.ndarray) -> list[Hidden]:
        return suppress(cells[chosen], [attribute.codes[chosen] for attribute in attributes], rows.min_cell)

    strata = [labelled]
    if rows.scale.label_type.has_favourable:
        strata = [labelled & (cells["label"] == label).to_numpy() for label in (0, 1)]
    by_label = [hidden_among(stratum) for stratum in strata]
    for attribute, groups, *of_labels in zip(attributes, hidden_among(decided), *by_label, strict=True):
        labels = NOTHING_HIDDEN
        for hidden in of_labels:
            labels = labels.joined(hidden)
        yield Redaction(attribute, groups, labels, rows.min_cell)


def unit_to_show(rows: CountedRows, finest: Attribute) -> LabelType:
    """Return the unit of numbers without the people of small groups, if they are so few that it would tell on them."""
    label_type = rows.scale.label_type
    if not isinstance(label_type, NumberLabel):
        return label_type
    decided = rows.cells["decision"].notna().to_numpy()
    cells = rows.cells[decided]
    atoms = np.unique(cell_keys(cells["task"], finest.codes[decided]), return_inverse=True)[1]
    people = count_people_by(cells, atoms, ["task"])
    is_small = people < rows.min_cell
    if not 0 < people[is_small].sum() < rows.min_cell:
        return label_type
    others = cells[~is_small[atoms]]
    spread = robust_spread(label_type.to_users(others["decision"].to_numpy()), others["rows"].to_numpy())
    # The last digits, and the old centre, still depend on those people.
    scale = float(f"{spread or 1:.9g}")
    return replace(label_type, mean=scale * round(label_type.mean / scale), scale=scale)


def _with_verdicts_of(
    whole: pd.DataFrame, left: pd.DataFrame, about_hidden: list[list[Caution]], criterion: str
) -> pd.DataFrame:
    """Return the figures of ``left``, with the verdicts and the figure-free cautions of ``whole``."""
    cautions = []
    for of_whole, of_left, hidden, verdict, verdict_left in zip(
        whole["cautions"], left["cautions"], about_hidden, whole["verdict"], left["verdict"], strict=True
    ):
        found = [caution for caution in of_whole if caution.code in _OF_ALL_ROWS]
        found += [caution for caution in of_left if caution.code not in _OF_ALL_ROWS]
        if hidden and verdict == NOT_MET and verdict_left != NOT_MET:
            found.append(Caution.of("hidden_not_met"))
        cautions.append(hidden + found)
    shown = left.assign(**whole.filter(["verdict", "recent_verdict", "unknown_rows"]), cautions=pd.Series(cautions))
    is_partial = [has_partial_gap([caution.code for caution in found], criterion) for found in about_hidden]
    return shown.assign(rows_needed=left["rows_needed"].mask(whole["rows_needed"].isna() | np.array(is_partial)))


def _is_told_by(caution: Caution, tasks: pd.DataFrame) -> bool:
    """Say whether a caution of all tasks repeats none that the tasks themselves hide."""
    return caution.code != "task_unfit" or any(caution.values["reason"] in found for found in tasks["cautions"])


def has_partial_gap(codes: Sequence[str], criterion: str) -> bool:
    """Say from a row's cautions whether its gap leaves out somebody who is hidden."""
    return "hidden_groups" in codes or ("hidden_labels" in codes and criterion != PARITY)


def without_partial_figures(table: pd.DataFrame, criterion: str) -> pd.DataFrame:
    """Empty the figures that leave somebody out, since they could flatter. The main ones move to ``shown_`` columns."""
    if not table["caution_codes"].str.contains("hidden_groups|hidden_labels").any():
        return table
    codes = table["caution_codes"].str.split()
    of_shown = table.filter(regex="^(recent_)?(gap|impact_ratio|adverse_ratio)").add_prefix("shown_")
    table = table.astype(dict.fromkeys(table.filter(["rows", "labelled_rows"]), "Int64"))
    of_labels = table.columns[table.columns.get_loc("caution_codes") + 1 :]
    figures = table.select_dtypes("number").columns.difference(["task", "unknown_rows", "capacity"])
    table.loc[["hidden_groups" in found for found in codes], figures] = np.nan
    table.loc[["hidden_labels" in found for found in codes], of_labels] = np.nan
    gaps = table.filter(regex="^(recent_)?gap").columns
    table.loc[[has_partial_gap(found, criterion) for found in codes], gaps] = np.nan
    return table.join(of_shown)


def without_partial_periods(periods: pd.DataFrame, tasks: pd.DataFrame, criterion: str) -> pd.DataFrame:
    """Move the periods' figures that leave somebody out to ``shown_`` columns, by the cautions of their tasks."""
    keys = ["task", "attribute"]
    codes = periods[keys].merge(tasks, how="left", on=keys)["caution_codes"].str.split()
    is_partial = np.array([has_partial_gap(found, criterion) for found in codes], dtype=bool)
    if not is_partial.any():
        return periods
    figures = periods.filter(regex="rows|share|gap|ratio")
    emptied = {name: figure.mask(is_partial) for name, figure in figures.items()}
    return periods.assign(**emptied).join(figures.add_prefix("shown_"))


def without_small_shares(drift: pd.DataFrame, min_cell: int) -> pd.DataFrame:
    """Empty the shares of a table of drift that count only a few rows, or all but a few."""
    shown = drift.copy()
    for when in ("before", "now"):
        rows = drift[f"rows_{when}"].astype(float)
        share = drift[f"share_{when}"].astype(float)
        fewer = (np.minimum(share, 1 - share) * rows).round()
        shown[f"share_{when}"] = share.mask((rows < min_cell) | fewer.between(1, min_cell - 1))
    return shown
