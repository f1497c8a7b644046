"""Lines of text, and the numbers, labels and dates that they spell."""

import gzip
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

MISSING = ["", *"na n/a #n/a n.a. <na> nan -nan null none missing . ? - -- \N{EN DASH} \N{EM DASH}".split()]  # noqa: SIM905
# In a column of names, the other spellings could be names.
MISSING_NAMES = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")
GROUPED = r"[-+]?[1-9]\d{0,2}%s\d{3}"


class Spelling(NamedTuple):
    """How a file writes things, where the file itself cannot say."""

    encoding: str = "utf-8-sig"
    missing: Sequence[str] = ()
    decimal: str | None = None
    date_format: str | None = None


def suffix(path: Path) -> str:
    """In lower case, and without any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path, spelling: Spelling) -> list[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=spelling.encoding, newline="") as file:
            lines = list(file)
    except UnicodeError as error:
        remedy = "Save it as UTF-8, or give --encoding, such as utf-16 or cp1252."
        raise ValueError(f"It is not {spelling.encoding.removesuffix('-sig')} text. {remedy}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"It is not a whole gzip file: {error}") from error
    if any("\0" in line for line in lines[:5]):
        raise ValueError("It holds zero bytes, so it is binary or UTF-16. Save it as UTF-8, or give --encoding.")
    return lines


def _refuse(cells: pd.Series, wrong: pd.Series, reason: str) -> None:
    for line, cell in cells[wrong.to_numpy(bool)].head(1).items():
        raise ValueError(f"Line {line} has {cell!r} in column {cells.name!r}, {reason}")


def _present(cells: pd.Series, spelling: Spelling) -> pd.Series:
    return cells[~cells.str.casefold().isin([*MISSING, *map(str.casefold, spelling.missing)])]


def decimal_mark(cells: pd.Series, spelling: Spelling, separator: str) -> str:
    """That of a table's numbers, from any that could not have been grouped in thousands."""
    if spelling.decimal:
        return spelling.decimal
    distinct = cells.drop_duplicates()
    marked = {mark: distinct[distinct.str.fullmatch(rf"[-+]?\d*\{mark}\d+([eE][-+]?\d+)?")] for mark in ".,"}
    for mark, own in marked.items():
        if not own.str.fullmatch(GROUPED % f"\\{mark}").all():
            return mark
    doubtful = pd.concat([marked[","], marked["."][: None if separator == ";" else 0]])
    for line, cell in doubtful.head(1).items():
        raise ValueError(f"Line {line} has {cell!r}, which could have decimals or thousands. Give --decimal.")
    return "."


def to_numbers(cells: pd.Series, spelling: Spelling) -> pd.Series:
    """`cells` are indexed by line, and `spelling.decimal` is settled."""
    present = _present(cells, spelling)
    codes, distinct = pd.factorize(present)
    text = pd.Series(distinct).str.replace("\N{MINUS SIGN}", "-")
    text = text.str.translate({ord(","): ".", ord("."): ","}) if spelling.decimal == "," else text
    is_number = pd.to_numeric(text, errors="coerce").notna().to_numpy()
    advice = f"which is not a number with the decimal mark {spelling.decimal!r}. Correct it, or list it in --missing."
    _refuse(present, pd.Series(~is_number[codes]), advice)
    numbers = pd.Series(text.astype(float).to_numpy()[codes], present.index)
    _refuse(present, np.isinf(numbers), "which is not finite. Correct it, or list it in --missing.")
    return numbers.mask(numbers.isin(pd.to_numeric(list(spelling.missing), errors="coerce"))).reindex(cells.index)


def to_labels(cells: pd.Series, spelling: Spelling, may_be_missing: bool) -> pd.Series:
    """Integers if all are written as such, and otherwise the text as it is."""
    present = cells[~cells.isin([*MISSING_NAMES, *spelling.missing] if may_be_missing else [""])]
    for own in [present, *([_present(cells, spelling)] if may_be_missing else [])]:
        distinct = own.drop_duplicates()
        if distinct.str.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]0+)?").all():
            numbers = dict(zip(distinct, distinct.str.replace(r"[.,]0+", "", regex=True).astype(int), strict=True))
            return own.map(numbers).reindex(cells.index)
    if may_be_missing and len(present) > 1 and present.iloc[1:].str.fullmatch(r"\d+").all():
        _refuse(
            present[:1],
            present[:1] != "",
            "above labels that are all numbers. If the first line is a title, delete it.",
        )
    present = present.str.normalize("NFC")
    distinct = present.drop_duplicates()
    alike = distinct.str.normalize("NFKC").str.casefold().str.rstrip(".")
    for line, name in distinct[alike.duplicated().to_numpy()].head(1).items():
        other = distinct[(alike == alike[alike.duplicated()].iloc[0]).to_numpy()].iloc[0]
        warnings.warn(f"{name!r} on line {line} and {other!r} are taken to be different names.", stacklevel=2)
    return present.astype(object).reindex(cells.index)


def to_times(cells: pd.Series, spelling: Spelling) -> pd.Series:
    """Numbers, or dates in any one format."""
    present = _present(cells, spelling)
    if (
        spelling.date_format is None
        and present.head(1).str.fullmatch(r"[-+\N{MINUS SIGN}]?\d*[.,]?\d*([eE][-+]?\d+)?").all()
    ):
        numbers = to_numbers(cells, spelling)
        return numbers.astype(int) if (numbers == numbers.round()).all() and numbers.abs().max() < 2**53 else numbers
    first = present.iloc[0] if len(present) else ""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        guesses = [guess_datetime_format(first, day_first) for day_first in (False, True)]
    year_first = str(guesses[0]).startswith("%Y")
    formats = [spelling.date_format] if spelling.date_format else ["ISO8601", guesses[0]] if year_first else guesses
    readings = [pd.to_datetime(present, format=each or "ISO8601", errors="coerce", utc=True) for each in formats]
    whole = [each for each in readings if each.notna().all()]
    if not whole:
        _refuse(
            present,
            min(readings, key=lambda each: each.isna().sum()).isna(),
            "which is not a number or a date like the first. Give --date-format.",
        )
    _refuse(
        present, whole[0] != whole[-1], "in which either the day or the month could come first. Give --date-format."
    )
    return whole[0].dt.tz_localize(None).reindex(cells.index)
