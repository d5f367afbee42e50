"""Checking the training batches of a user's own loader, without making an accelerator's step wait."""

from typing import Any

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, Rows, check_episodes, check_form, groups_are_labels

_MOST_WAITING = 1000


class BatchChecks:
    """Checks a batch on the CPU at once. Elsewhere its values wait for `finish`, unless it is the first."""

    def __init__(self) -> None:
        self._waiting: list[Episodes] = []
        self._first = True

    def admit(self, batch: Any, schema: Schema) -> Episodes:
        """Return a batch that is safe to train on, and refuse a wrong one now or in `finish`."""
        check_form(batch)
        if self._first or batch.query.mask.is_cpu:
            check_episodes(batch, schema.num_groups, schema.label_type)
            if self._first and groups_are_labels(batch.query):
                raise InputError(
                    "The first batch's groups equal its targets, so a fair model could predict nothing. Give Rows the "
                    "features, the targets and then the protected groups."
                )
            self._first = False
            return batch
        if len(self._waiting) >= _MOST_WAITING:
            self.finish(schema)
        # Copies, since a loader may reuse its tensors. The features are not needed.
        kept = (type(rows)(rows.mask[..., None], *(part.clone() for part in rows[1:])) for rows in batch)
        self._waiting.append(Episodes(*kept))
        # An index out of range would end the process before the check could name it.
        return Episodes(_clamped(batch.support, schema), _clamped(batch.query, schema))

    def finish(self, schema: Schema) -> None:
        """Check the batches that are waiting."""
        while self._waiting:
            check_episodes(self._waiting[0], schema.num_groups, schema.label_type)
            del self._waiting[0]


def _clamped(rows: Rows, schema: Schema) -> Rows:
    targets = schema.label_type.clamped(rows.targets)
    return rows._replace(targets=targets, groups=rows.groups.clamp(0, schema.num_groups - 1))
