"""One HTML page that needs no other file."""

import base64
from collections.abc import Mapping
from html import escape
from importlib.metadata import version
from typing import Any

import pandas as pd

from bdfpjax.output.figures import FIGURES

MAX_ROWS = 60
SHOWN_TABLES = ("features", "states", "timescales", "emissions", "summary")
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c }
h1, p { overflow-wrap: anywhere }
img { max-width: 100%; height: auto }
figure { margin: 0 }
figcaption, footer, .note { color: #555 }
.verdict { padding: .8rem 1rem; border-left: 6px solid #b3261e; background: #fcecea }
.converged { border-color: #1b7f3b; background: #e9f6ed }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
"""


def _figure(fit: Any, kind: str) -> str:
    title, draw = FIGURES[kind]
    source = "data:image/png;base64," + base64.b64encode(draw(fit)._repr_png_()).decode()  # type: ignore[attr-defined]
    caption = escape(draw.__doc__ or "")
    return f'<h2>{title}</h2><figure><img src="{source}" alt="{title}"><figcaption>{caption}</figcaption></figure>'


def _table(name: str, table: pd.DataFrame) -> str:
    body = (
        table.head(MAX_ROWS)
        .rename(columns=lambda column: column.replace("_", " "))
        .to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format)
    )
    note = f'<p class="note">The first {MAX_ROWS} of {len(table)} rows. {name}.csv has them all.</p>'
    return f'<h2>Table: {name}</h2><div class="table">{body}</div>{note * (len(table) > MAX_ROWS)}'


def report(fit: Any, tables: Mapping[str, pd.DataFrame], title: str) -> str:
    """The verdict, the figures and the short tables."""
    sections = [
        f"<h1>{escape(title)}</h1><p>{escape(repr(fit)[1:-1])}</p>",
        f'<p class="verdict{" converged" * bool(fit.convergence)}">{escape(str(fit.convergence))}</p>',
        *(f'<p class="verdict">{escape(each)}</p>' for each in fit.cautions),
        *(_figure(fit, kind) for kind in fit.plot_kinds),
        *(_table(name, tables[name]) for name in SHOWN_TABLES if name in tables),
        f"<footer><p>Intervals are central and hold 95%, except ArviZ's in the summary.<br>"
        f"Made by bdfpjax {version('bdfpjax')}.</p></footer>",
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{STYLE}</style></head>\n<body>{chr(10).join(sections)}</body></html>\n"
    )
