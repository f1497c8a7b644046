"""Delimited tables with a header."""

import csv
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bdfpjax.files import text
from bdfpjax.files.text import Spelling
from bdfpjax.inputs import columns

SEPARATORS = "\t;|,"
SAMPLE_LINES = 200
NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def _width(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _separator(lines: list[str]) -> str:
    """The first that splits most lines. Commas that only ever stand inside a number are decimal marks."""
    for separator in SEPARATORS:
        rows = [row for row in csv.reader(lines[:SAMPLE_LINES], delimiter=separator) if _width(row)]
        split = [separator.join(row).strip() for row in rows if len(row) > 1]
        if len(split) > len(rows) / 2 and not all(map(NUMBER.fullmatch, split)):
            return separator
    return "\t"


def _header_position(rows: list[list[str]]) -> int:
    """Titles and notes above the header fill at most half of the cells. A header can be the last line of a comment."""
    sample = rows[:SAMPLE_LINES]
    full, is_comment = max(map(_width, sample)), ["".join(row).startswith("#") for row in [*sample, []]]
    for position, row in enumerate(sample):
        is_wide = _width(row) and _width(row) + (not row[0].strip()) > full / 2
        if is_wide and not all(is_comment[position : position + 2]):
            is_data = row[0].strip() and all(NUMBER.fullmatch(cell.strip()) for cell in row if cell.strip())
            if is_data and not _lacks_first_name(rows, position):
                break
            return position
    raise ValueError("It has no header. Add a line of column names above the data.")


def _lacks_first_name(rows: list[list[str]], position: int) -> bool:
    """R leaves out the cell above the names of the rows."""
    return {len(row) for row in rows[position + 1 :] if _width(row)} == {len(rows[position]) + 1}


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame
    """As text, indexed by line."""
    empty_lines: list[int]
    """Those among the rows that could stand for a step with nothing observed."""
    separator: str
    spelling: Spelling

    @classmethod
    def read(cls, path: Path, spelling: Spelling) -> "Table":
        lines = text.read_lines(path, spelling)
        separator, rows, numbers = _separator(lines), [], []
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                rows.append(row)
                numbers.append(reader.line_num)
        except csv.Error as error:
            raise ValueError(f"Line {reader.line_num} cannot be read ({error}). Check the quotation marks.") from error
        if not any(map(_width, rows)):
            raise ValueError("It is empty.")
        position = _header_position(rows)
        # Between commas, the extra cell could come from a decimal comma.
        unnamed = [""] * (separator != "," and _lacks_first_name(rows, position))
        names, kept, empty = [*unnamed, *map(str.strip, rows[position])], {}, []
        num_named = max(number for number, name in enumerate(names, 1) if name)
        for line, row in zip(numbers[position + 1 :], rows[position + 1 :], strict=True):
            # A single column's missing value is written as a pair of quotation marks.
            if not "".join(row).strip() and not (len(names) == 1 and '"' in lines[line - 1]):
                empty += [line] if len(row) > 1 or len(names) == 1 else []
            elif len(row) == len(names):
                kept[line] = row
            elif len(row) < num_named or _width(row[len(names) :]):
                raise ValueError(
                    f"Line {line} has {len(row)} cells, but the header on line {numbers[position]} has {len(names)}."
                )
            else:
                kept[line] = (row + [""] * len(names))[: len(names)]
        if not kept:
            raise ValueError("It has a header and no rows.")
        cells = pd.DataFrame(list(kept.values()), pd.Index(list(kept), name="line"), dtype=str).apply(
            lambda column: column.str.strip()
        )
        used = [number for number, name in enumerate(names) if name or cells[number].ne("").any()]
        cells = cells[used].set_axis([names[number] for number in used], axis=1)
        return cls(cells, [line for line in empty if line < cells.index[-1]], separator, spelling)

    def where(self, conditions: Sequence[str]) -> "Table":
        """The rows that meet every `COLUMN=VALUE`."""
        cells = self.cells
        for name, _, wanted in (condition.partition("=") for condition in conditions):
            column = cells[columns.find(cells, "column to select by", name)]
            if not column.eq(wanted).any():
                raise ValueError(
                    f"No row has {wanted!r} in column {name!r}, which has {', '.join(column.unique()[:10])}."
                )
            cells = cells[column == wanted].drop(columns=column.name)
        return replace(self, cells=cells)

    def typed(
        self,
        numbers: Sequence[Any] = (),
        times: Sequence[Any] = (),
        names: Sequence[Any] = (),
        states: Sequence[Any] = (),
    ) -> pd.DataFrame:
        """Those columns, converted. Any that is None is skipped."""
        numeric = [self.cells[name] for name in [*numbers, *times] if name is not None]
        mark = text.decimal_mark(pd.concat(numeric), self.spelling, self.separator) if numeric else "."
        spelling = self.spelling._replace(decimal=mark)
        kinds: list[tuple[Sequence[Any], Callable[[pd.Series], pd.Series]]] = [
            (times, lambda cells: text.to_times(cells, spelling._replace(missing=()))),
            (names, lambda cells: text.to_labels(cells, spelling, may_be_missing=False)),
            (states, lambda cells: text.to_labels(cells, spelling, may_be_missing=True)),
            (numbers, lambda cells: text.to_numbers(cells, spelling)),
        ]
        return pd.DataFrame(
            {name: convert(self.cells[name]) for each, convert in kinds for name in each if name is not None}
        )
