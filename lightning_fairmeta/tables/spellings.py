"""Values of a task or a protected column that may not be what their user means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_fairmeta.core.codebook import CodedColumn, matching
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.tables.numerals import NUMERAL

_FEW_VALUES = 10
_SEXES = dict.fromkeys(["female", "woman", "women"], "f") | dict.fromkeys(["male", "man", "men"], "m")
_ACCENTS = re.compile("[\u0300-\u036f]")


def _other_spellings(keys: Sequence[str]) -> dict[str, str]:
    """Map values to what they may stand for, in a column that has M and F beside their words, or two pairs of flags."""
    if len(keys) > _FEW_VALUES:
        return {}
    flags = {key: word for word in ("yes", "no") for key in keys if matching(key, [word])}
    letters = {key for key in keys if len(key) == 1 and key.isalpha()}
    words = {key: key[0] for key in keys if key[:1] in letters and len(key) > 1}
    if len(set(words.values())) == len(letters) > 1:
        return words
    return flags if len(flags) > 3 else _SEXES


def lookalikes(coded: CodedColumn, columns: Iterable[Any]) -> list[str]:
    """Name values that may be one: they differ only in accents or their last mark, or spell one word in two ways."""
    meant = _other_spellings(coded.keys)
    alike = defaultdict(list)
    for key, name in zip(coded.keys, coded.names, strict=True):
        bare = _ACCENTS.sub("", unicodedata.normalize("NFD", key)).rstrip(".,;:!*") or key
        alike[meant.get(key, bare)].append(name)
    twins = [" and ".join(map(repr, names[:2])) for names in alike.values() if len(names) > 1]
    if not twins:
        return []
    return [
        f"In {quoted(columns)}, {'; '.join(twins[:3])} count as different values. Spell them alike if they are one."
    ]


def measurement_as_groups(keys: Sequence[str], name: Any) -> list[str]:
    """Return a note if a protected column's values look like a measurement."""
    if len(keys) <= 2 * _FEW_VALUES or not all(map(NUMERAL.fullmatch, keys)):
        return []
    return [
        f"The protected column {name!r} holds {len(keys)} different numbers, and each counts as a group, which "
        "leaves few rows to measure a gap on. Cut a continuous column such as age into a few bands."
    ]
