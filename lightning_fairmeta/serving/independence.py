"""Whether rows are independent evidence, with each person once. Copies, as after a join, would narrow an interval."""

import numpy as np

_LEAST_KINDS = 16
_LEAST_MIXED = 10


def are_copies(hashes: np.ndarray, groups: np.ndarray, targets: np.ndarray) -> bool:
    """Say whether rows repeat more than different people with equal features explain, given their `row_hashes`."""
    _, kinds, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    groups = groups - groups.min(initial=0)
    values, labels = np.unique(targets, return_inverse=True)
    candidates = [len(values) * groups + labels]
    if 2 * len(sizes) <= len(kinds):
        # The visits of one person share a group, and may differ in their label. It takes many to tell them from people.
        candidates.append(groups)
    for cells in candidates:
        width = cells.max(initial=0) + 1
        distinct, copies = np.unique(kinds * width + cells, return_counts=True)
        if _are_multiplied(copies) or _never_differ(sizes, distinct // width, distinct % width):
            return True
    return False


def one_row_a_person(people: np.ndarray) -> np.ndarray:
    """Return the places of as many rows as some people's are worth, spread evenly over all (Kish).

    Where everybody has equally many rows, that is one of each.
    """
    sizes = np.unique(people, return_counts=True)[1]
    worth = max(1, round(len(people) ** 2 / (sizes**2).sum()))
    return people.argsort(kind="stable")[((np.arange(worth) + 0.5) * len(people) / worth).astype(int)]


def _are_multiplied(copies: np.ndarray) -> bool:
    return (len(copies) >= _LEAST_KINDS and bool(np.gcd.reduce(copies) > 1)) or _one_count_stands_out(copies)


def _one_count_stands_out(copies: np.ndarray) -> bool:
    """Say whether too many rows occur k times, for some k.

    Among independent draws from any population, k! times the number of rows that occur k times is log-convex.
    """
    rows = np.r_[np.bincount(copies), 0]
    before = rows[1:-2]
    middle = rows[2:-1]
    after = rows[3:]

    def at_most(count: np.ndarray) -> np.ndarray:
        return count + 2 * np.sqrt(count) + 2

    return bool((middle - 3 * np.sqrt(middle) > np.sqrt(1.5 * at_most(before) * at_most(after))).any())


def _never_differ(sizes: np.ndarray, kinds: np.ndarray, cells: np.ndarray) -> bool:
    """Say whether rows with equal features hardly ever differ in group or label, as different people's would."""
    shares = np.bincount(cells) / len(cells)
    by_chance = (sizes > 1).sum() * (1 - (shares**2).sum())
    return bool(by_chance >= _LEAST_MIXED and (np.bincount(kinds) > 1).sum() < by_chance / 30)
