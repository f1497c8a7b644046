"""A fit's tables, BED files and report, written to a folder."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import colormaps

from bdfpjax.files.replacing import replacing
from bdfpjax.output.report import report

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def write_table(table: pd.DataFrame, path: Path) -> None:
    texts = {name: column.map(_as_text) for name, column in table.items() if column.dtype.kind == "O"}
    with replacing(path) as partial:
        table.assign(**texts).to_csv(partial, index=False)  # type: ignore[arg-type]


def write_bed(segments: pd.DataFrame, folder: Path) -> None:
    """One BED9 file for each sample, coloured by state."""
    colours = [",".join(map(str, each[:3])) for each in colormaps["tab20"](range(20), bytes=True)]
    samples = segments.groupby("sample")
    for number, (sample, rows) in enumerate(samples):
        name = (
            "states.bed"
            if len(samples) == 1
            else f"states-{number}-{re.sub(r'[^A-Za-z0-9_]+', '_', str(sample))[:60]}.bed"
        )
        rows = rows.sort_values(["chrom", "start"])
        columns = {"score": 0, "strand": ".", "thick_start": rows.start, "thick_end": rows.end}
        bed = rows[["chrom", "start", "end", "state"]].assign(
            **columns, colour=[colours[each % 20] for each in rows.state]
        )
        with replacing(folder / name) as partial:
            bed.to_csv(partial, sep="\t", header=False, index=False, lineterminator="\n")


def export(fit: Any, folder: Any, title: str) -> None:
    """The report comes last, since it takes longest."""
    folder, tables = Path(folder), fit.tables()
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        write_table(table, folder / f"{name}.csv")
    if "segments" in tables:
        write_bed(tables["segments"], folder)
    with replacing(folder / "report.html") as partial:
        partial.write_text(report(fit, tables, title or "bdfpjax report"), encoding="utf-8")
