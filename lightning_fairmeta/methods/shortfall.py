"""What DecisionPDFM says where it misses ``max_gap``, or meets it at a high price."""

import numpy as np

from lightning_fairmeta.auditing.evidence import gap_interval
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.deploy.rows import NewTask
from lightning_fairmeta.errors import warn
from lightning_fairmeta.methods.task_pool import Balance

_GAP_WORTH_A_WARNING, _COST_WORTH_A_WARNING = 0.02, 0.1


def _warn_open(where: str, least: float, max_gap: float, group_aware: bool) -> None:
    if least > max_gap + _GAP_WORTH_A_WARNING:
        warn(
            f"{where} is still at least {least:.2f}, against max_gap={max_gap}. Give adapt more unlabelled rows"
            f"{'' if group_aware else ', or train with group_aware=True'}, and use evaluate before relying on a model."
        )


def check_fit(balance: Balance, max_gap: float, group_aware: bool) -> None:
    """Warn of what the meta-learned multipliers do on the tasks from which they were learned."""
    _warn_open("On the tasks that it learned from, the mean gap", balance.open_gap, max_gap, group_aware)
    if balance.accuracy_cost > _COST_WORTH_A_WARNING:
        advice = (
            "" if group_aware else ", or train with group_aware=True, since the features may say little of the group"
        )
        warn(f"Closing the gap costs about {balance.accuracy_cost:.2f} in accuracy. Raise max_gap={max_gap}{advice}.")


def check_adapted(site: AdaptedModel, task: NewTask, max_gap: float) -> None:
    """Warn where a new task's own rows show an open gap."""
    criterion, group_aware = site._blueprint.criterion, site._blueprint.group_aware
    # Parity ignores the labels, so a missing one may count as either.
    parts = [task.labelled, task.others] if criterion == "demographic_parity" else [task.labelled]
    counts = sum(site._counts(own._replace(targets=own.targets.nan_to_num())) for own in parts)
    least, _ = gap_interval(np.asarray(counts), criterion, confidence=0.99)
    _warn_open("On the rows that it adapted on, the gap", least, max_gap, group_aware)
