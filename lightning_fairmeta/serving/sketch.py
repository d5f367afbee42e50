"""Recognising a set of rows again, from sums over them all. No row's own hash is kept."""

import base64
from typing import Any, NamedTuple

import numpy as np
import scipy

from lightning_fairmeta.features.hashing import mixed, run_hashes
from lightning_fairmeta.features.profile import LEAST_ROWS

# Beyond so many rows, a task's own rows hardly flatter its model, so its sketch need not grow.
_MOST_BITS_OF_A_TASK = 4096
# How often a row of the set agrees with its bit, where there are as many bits as rows.
_AGREEMENT = 0.84
# Small enough that an audit of thousands of tasks seldom has a false alarm.
_SIGNIFICANT = 1e-4
# Too few to tell anything of ten rows or more, and enough that other rows match once in a million.
_CHECKSUM_BITS = 20
# So many rows in their order tell tables apart, even where each is one of two kinds.
_SHORT_RUN = 16
# The 32 bits that are kept of so many rows are half a bit of each.
_LONG_RUN = 64


def _votes(hashes: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bit at which each row votes, and its vote."""
    return (hashes % np.uint64(bits)).astype(int), hashes >> np.uint64(63) == 1


class RowSketch(NamedTuple):
    """A count sketch of which only the signs are kept: each bit is the majority of the rows that vote at it.

    Half of all other rows agree with their bit, and one in six of the set's own rows does not. So it can show neither
    that one person was in the set nor that they were not. Only the share of many rows that agree shows an overlap.

    Attributes:
        bits: The signs, in base 64.
        by_chance: At most this share of other people equal one of its rows, which are those that stand only once.
        is_telling: Whether most rows are among them. Of people who all look alike, it can tell nothing.
    """

    bits: str
    by_chance: float
    is_telling: bool

    @classmethod
    def of(cls, hashes: np.ndarray, most_bits: int | None = None) -> "RowSketch":
        kinds, copies = np.unique(hashes, return_counts=True)
        single = kinds[copies == 1]
        bits = 8 * max(1, min(len(single), most_bits or len(single)) // 8)
        places, votes = _votes(single, bits)
        margins = np.bincount(places, np.where(votes, 1, -1), bits)
        # Three times Good and Turing's estimate, since another task may have more of the common rows. A row that is
        # drawn with any fixed chance stands exactly once in at most 1 / e of all tables.
        in_pairs = 2 * (copies == 2).sum()
        by_chance = min(3 * in_pairs / max(1, len(single) + in_pairs), 1 / np.e)
        packed = base64.b64encode(np.packbits(margins > 0).tobytes()).decode()
        return cls(packed, float(by_chance), bool(2 * len(single) > len(hashes)))

    def p_values(self, hashes: np.ndarray, sets: np.ndarray, num_sets: int) -> np.ndarray:
        """Return, for each of some sets of rows, the chance that so many rows of other people would agree."""
        bits = np.unpackbits(np.frombuffer(base64.b64decode(self.bits), dtype=np.uint8))
        # Each distinct row of a set is one trial.
        _, firsts = np.unique(hashes + sets.astype(np.uint64), return_index=True)
        places, votes = _votes(hashes[firsts], len(bits))
        agreed = np.bincount(sets[firsts], bits[places] == votes, num_sets)
        trials = np.bincount(sets[firsts], minlength=num_sets)
        chance = 0.5 + self.by_chance * (_AGREEMENT - 0.5)
        return scipy.special.bdtrc(agreed - 1, trials, chance)


def _checksum(hashes: np.ndarray, groups: np.ndarray) -> int:
    """Sum up a set of rows in any order. The groups enter only through their numbers of rows, as in a profile."""
    terms = mixed(hashes) + mixed((groups + 2).astype(np.uint64))
    return int(terms.sum()) % 2**_CHECKSUM_BITS


def _long_runs(hashes: np.ndarray) -> np.ndarray:
    return run_hashes(hashes, _LONG_RUN).astype(np.uint32)


class UsedRows(NamedTuple):
    """What a task's model keeps of the rows that it adapted on. By default it had too few to keep anything.

    Attributes:
        checksums: The size and the checksum of all the rows, of the labelled ones, and of the others.
        runs: Where most rows look alike, a sketch of runs of them in their order.
        ends: Otherwise, a checksum of their first run and of their last, which show where two slices overlap.
        is_of_old_file: The rows were hashed by `old_row_hashes`.
    """

    sketch: RowSketch | None = None
    checksums: tuple[tuple[int, int], ...] = ()
    runs: RowSketch | None = None
    ends: tuple[int, ...] = ()
    is_of_old_file: bool = False

    @classmethod
    def of(cls, hashes: np.ndarray, groups: np.ndarray, labelled: int) -> "UsedRows":
        """Take the rows' hashes and groups, with so many labelled ones first."""
        if len(hashes) < LEAST_ROWS:
            return cls()
        parts = [slice(None)]
        if LEAST_ROWS <= labelled <= len(hashes) - LEAST_ROWS:
            parts += [slice(labelled), slice(labelled, None)]
        checksums = tuple((len(hashes[part]), _checksum(hashes[part], groups[part])) for part in parts)
        sketch = RowSketch.of(hashes, _MOST_BITS_OF_A_TASK)
        if not sketch.is_telling:
            return cls(sketch, checksums, RowSketch.of(run_hashes(hashes, _SHORT_RUN), _MOST_BITS_OF_A_TASK))
        runs = _long_runs(hashes).tolist()
        return cls(sketch, checksums, ends=(*runs[:1], *runs[-1:]))

    def overlap(self, hashes: np.ndarray, groups: np.ndarray) -> bool:
        """Say whether some rows begin or end with these, or hold more of them than chance explains."""
        for size, checksum in self.checksums:
            ends = (slice(size), slice(-size, None)) if size <= len(hashes) else ()
            if any(_checksum(hashes[end], groups[end]) == checksum for end in ends):
                return True
        if np.isin(self.ends, _long_runs(hashes)).any():
            return True
        if self.runs and _agrees(self.runs, run_hashes(hashes, _SHORT_RUN)):
            return True
        return self.sketch is not None and _agrees(self.sketch, hashes)

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "UsedRows":
        """Undo what JSON makes of it."""
        sketch, checksums, runs, ends, is_of_old_file = plain
        return cls(
            RowSketch(*sketch) if sketch else None,
            tuple(map(tuple, checksums)),
            RowSketch(*runs) if runs else None,
            tuple(ends),
            is_of_old_file,
        )


def _agrees(sketch: RowSketch, hashes: np.ndarray) -> bool:
    return bool(sketch.p_values(hashes, np.zeros(len(hashes), dtype=int), 1)[0] < _SIGNIFICANT)
