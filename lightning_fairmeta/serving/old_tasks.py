"""What formats 1 and 2 kept of each task's rows, converted to the sketch and the profile of format 3."""

import hashlib
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.features.columns import CategoryColumn
from lightning_fairmeta.features.profile import MARKS, NOT_COUNTED, SYMPTOMS
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.sketch import UsedRows


def old_row_hashes(features: Tensor, groups: Tensor) -> list[int]:
    """Return the hash that those formats stored of each row: of its features in half precision, and its group."""
    values = features.flatten(1).float().numpy() + 0.0
    if features.is_floating_point():
        values = values.clip(-6e4, 6e4).astype(np.float16)
    contents = (row.tobytes() + str(group).encode() for row, group in zip(values, groups.tolist(), strict=True))
    return [int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little") for content in contents]


def convert_tasks(tasks: dict[str, Any], tensors: dict[str, Tensor], schema: Schema) -> dict[str, Tensor]:
    """Give each of some stored tasks its ``used_rows``, and return the tensors without any row's hash."""
    tensors = dict(tensors)

    def take_out(name: str) -> list[np.ndarray]:
        sizes = tensors.pop(f"fairmeta.sizes.fairmeta.{name}", torch.zeros(len(tasks), dtype=torch.long))
        values = tensors.pop(f"fairmeta.tasks.fairmeta.{name}", torch.zeros(0, dtype=torch.long))
        return [part.numpy() for part in values.split(sizes.tolist())]

    for key, pairs in zip(sorted(tasks), take_out("used_rows"), strict=True):
        task = tasks[key]
        hashes = pairs[::2].astype(np.uint64)
        used = UsedRows.of(hashes, np.zeros(len(hashes), dtype=int), task["labelled"])
        task["used_rows"] = used._replace(is_of_old_file=len(hashes) > 0)
        if not task["labelled"] and not task["unlabelled"]:
            # The model of one task did not store these two numbers.
            task["labelled"] = len(hashes)
    profiles = [_converted_profile(counts, schema) if len(counts) else [] for counts in take_out("profile")]
    tensors["fairmeta.tasks.fairmeta.profile"] = torch.tensor(list(chain.from_iterable(profiles))).int()
    tensors["fairmeta.sizes.fairmeta.profile"] = torch.tensor(list(map(len, profiles)))
    return tensors


def _converted_profile(counts: np.ndarray, schema: Schema) -> list[int]:
    """Convert counts of all rows, of each group, and of the rows above each mark on each encoded feature."""
    (rows,), groups, rest = np.split(counts, [1, 1 + schema.num_groups])
    converted: list[int] = []
    for column in schema.encoder.columns if schema.encoder else ():
        if isinstance(column, CategoryColumn):
            known, rest = np.split(rest, [column.width])
            unseen = rows - known.sum()
            is_empty = np.arange(column.width) == column.place_of_empty
            converted += [known[is_empty].sum(), unseen, *np.where(is_empty, 0, known)]
        else:
            above, empty, rest = np.split(rest, [len(MARKS), len(MARKS) + column.width - 1])
            histogram = -np.diff([rows, *above, 0])
            # An empty cell was counted as the mean.
            histogram[MARKS.searchsorted(0)] -= empty.sum()
            converted += [empty.sum(), *histogram, *[NOT_COUNTED] * len(SYMPTOMS)]
    return [*converted, rows - groups.sum(), 0, *groups]
