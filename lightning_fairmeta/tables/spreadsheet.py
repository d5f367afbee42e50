"""Writing CSV that a spreadsheet shows as it is."""

import re

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_fairmeta.core.codebook import factorize

# Text that a spreadsheet would run. A plain negative number is none.
_FORMULA = r"^ *[=+\-@\t\r\n]"
_NEGATIVE = r"^-\d+([.,]\d+)?([eE][-+]?\d+)?$"


def _text_cells(texts: pa.Array) -> pa.Array:
    """Disarm the texts that are formulas, and quote those that hold a separator."""
    is_formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NEGATIVE))
    texts = pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
    in_quotes = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    # A spreadsheet may split at semicolons or tabs, and run what follows one.
    return pc.if_else(pc.match_substring_regex(texts, '[,;\t"\r\n]'), in_quotes, texts)


def _cells(column: pd.Series) -> pa.Array:
    """Return a column as the text of its cells."""
    if column.dtype == float:
        texts = pc.cast(pa.array(column, from_pandas=True), pa.string())
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        return pc.if_else(is_whole, pc.binary_join_element_wise(texts, ".0", ""), texts)
    codes, values = factorize(column)
    texts = pa.array(list(map(str, values.tolist())), pa.string())
    return _text_cells(texts).take(pa.array(codes, mask=codes < 0))


def as_csv(table: pd.DataFrame, header: bool = True) -> bytes:
    """Return a table as UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    columns = [_cells(table[name]) for name in table]
    if len(columns) == 1:
        # Readers pass over a blank line.
        columns = [pc.replace_substring_regex(columns[0].fill_null(""), "^$", '""')]
    lines = pc.binary_join_element_wise(*columns, ",", null_handling="replace").to_pylist()
    if header:
        names = _text_cells(pa.array(map(str, table.columns), pa.string()))
        lines.insert(0, ",".join(names.to_pylist()))
    return "\n".join([*lines, ""]).encode()


def without_apostrophes(column: pd.Series) -> pd.Series:
    """Undo what `as_csv` did to the text that a spreadsheet would run."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    disarmed = re.compile("'" + _FORMULA.removeprefix("^"))
    changed = {text: text[1:] for text in column.unique() if isinstance(text, str) and disarmed.match(text)}
    return column.astype(object).map(lambda text: changed.get(text, text)) if changed else column
