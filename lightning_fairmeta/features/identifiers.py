"""Columns that name a row, a person or a place, and so describe no row of a new task."""

import re

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import MAYBE_MISSING, MISSING, code_column, factorize, sampled
from lightning_fairmeta.features.columns import differ_within
from lightning_fairmeta.tables.kinds import Kind, numbers_as_text

_PERSON = "patient|person|user|customer|client|applicant|candidate|employee|student|member|participant"
_THEIRS = "pat|cust|emp|subject|respondent|household|account|case|record|row|serial|passport|national"
_NUMBER = "id|uid|identifier|key|no|nr|num|number|nummer"
_CHANNEL = "e ?mail|(tele|cell )?phone|tel|mobile"
_CONTACT = f"{_CHANNEL}|ssn|mrn|iban|uuid|guid"
_PERSONAL_HEADER = re.compile(
    rf"[pu]?id|index|(index )?level 0|unnamed \d+|row|name|(id )?({_PERSON})|({_CONTACT})( ({_NUMBER}|address))?"
    rf"|(.* )?({_PERSON}|{_THEIRS}) ?({_NUMBER}|code|name)|(.* )?(first|last|full|given|family|sur) ?name"
)
_EVENT = "visit|encounter|admission|stay|order|transaction|session|loan|claim|application"
_HEADER_OF_CODES = re.compile(rf"(.* )?([cegsu]?u?id|({_EVENT})id|identifier|key|code|ref|no|nr|number)|id .*|.*nummer")
_HEADER_OF_STAFF = re.compile(
    r"(\w+ )?(doctor|physician|clinician|surgeon|nurse|therapist|teacher|tutor|instructor|officer|manager|supervisor"
    r"|recruiter|interviewer|reviewer|assessor|underwriter|advis[eo]r|counsell?or|case ?worker|judge)( name)?"
)
# These may also head a few kinds of thing, so their cells must be full names.
_HEADER_OF_ANYONE = re.compile(r"(\w+ )?(owner|contact|provider|agent|author|staff|person|who|by)( name)?")
_FULL_NAME = re.compile(r"[^\W\d][\w'-]*([ .,]+[\w'-]+){1,4}\.?")
_PERSONAL_VALUE = re.compile(
    r"[^@\s]+@[^@\s]+|\{?[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}\}?|\+?(\(?\d\)?[ .-]?){9,15}"
)
_UNIX_TIME = re.compile(r"1\d{9}(\d{3})?")
_FRACTION = re.compile(r"\D?\d*[.,]\d+(e-?\d+)?\D?")
_EMPTY = MISSING | MAYBE_MISSING
# Fewer values serve as categories, whatever they are called.
_SEVERAL = 10
# Among fewer, it may be by chance or by design that each value has few rows, or one group.
_MANY = 50
# The encoder keeps no category with so few.
_FEW_ROWS = 9
_NEARLY_ALL = 0.95
_CELLS_LOOKED_AT = 100
_DIGITS_OF_A_PHONE = 6


def is_identifier(column: pd.Series, kind: Kind, tasks: np.ndarray, groups: np.ndarray) -> bool:
    """Judge a column by its header, by the form of its cells, and by how they fall among tasks and groups."""
    header = _words_of(str(column.name))
    examples = code_column(column.iloc[sampled(len(column))[:_CELLS_LOOKED_AT]], _EMPTY).keys
    if kind != "category" and any(map(_FRACTION.fullmatch, examples)):
        return False
    # Short numbers count calls or messages.
    if kind == "number" and re.fullmatch(_CHANNEL, header) and all(len(text) < _DIGITS_OF_A_PHONE for text in examples):
        return False
    is_personal = _PERSONAL_HEADER.fullmatch(header) is not None or _are_personal(examples, kind)
    is_personal |= kind == "category" and _are_names(header, examples)
    is_named_as_codes = _HEADER_OF_CODES.fullmatch(header) is not None
    if kind == "date" and not is_personal:
        return False
    if not (is_personal or is_named_as_codes) and numbers_as_text(column, kind):
        return False

    codes = _codes(column)
    filled = codes >= 0
    codes = np.unique(codes[filled], return_inverse=True)[1]
    sizes = np.bincount(codes)
    if len(sizes) < _SEVERAL:
        return False
    if is_personal:
        return True
    if kind == "number" and not is_named_as_codes and not _is_numbering(column[filled], sizes):
        return False
    if len(np.unique(tasks[filled])) > 2 and _determines(codes, tasks[filled]):
        return True
    if len(sizes) < _MANY:
        return False
    return float(np.median(sizes[codes])) <= _FEW_ROWS or _determines(codes, groups[filled])


def _words_of(header: str) -> str:
    """Return a header's words in lower case, split at punctuation and in camel case."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", header)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold()


def _are_names(header: str, examples: list[str]) -> bool:
    """Say whether a column of text names the people who dealt with the rows."""
    if _HEADER_OF_ANYONE.fullmatch(header):
        return sum(_FULL_NAME.fullmatch(text) is not None for text in examples) > len(examples) / 2
    return _HEADER_OF_STAFF.fullmatch(header) is not None


def _are_personal(examples: list[str], kind: Kind) -> bool:
    """Say whether most cells are email addresses, UUIDs or phone numbers. Large amounts share no length and prefix."""
    matches = [text for text in examples if _PERSONAL_VALUE.fullmatch(text)]
    if kind == "date" or len(matches) <= len(examples) / 2:
        return False
    if kind == "category" or matches[0].startswith("+"):
        return True
    return len({(len(text), text[:2]) for text in examples}) == 1 and not all(map(_UNIX_TIME.fullmatch, examples))


def _codes(column: pd.Series) -> np.ndarray:
    """Return a code for each spelling, and -1 where a cell is empty. `code_column` is slow on a million names."""
    codes, cells = factorize(column)
    if pd.api.types.is_numeric_dtype(cells):
        return codes
    is_empty = cells.astype(str).str.strip().str.lower().isin(_EMPTY)
    return np.where(np.append(is_empty, True)[codes], -1, codes)


def _is_numbering(column: pd.Series, sizes: np.ndarray) -> bool:
    """Say whether whole numbers all have equally many rows, though amounts in so narrow a range would often tie."""
    if sizes.min() != sizes.max():
        return False
    numbers = pd.to_numeric(column, errors="coerce")
    # So many amounts, drawn evenly from that range, would have ten ties.
    return bool((numbers % 1 == 0).all() and numbers.max() - numbers.min() < len(sizes) ** 2 / 20)


def _determines(codes: np.ndarray, others: np.ndarray) -> bool:
    """Say whether nearly every value keeps to one task or group, also among the rows outside the largest."""
    is_mixed = differ_within(codes, others, codes.max() + 1)
    outside = others != np.bincount(others).argmax()
    return bool(outside.any() and 1 - is_mixed[codes[outside]].mean() >= _NEARLY_ALL)
