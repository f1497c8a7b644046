"""Every timing, as Markdown tables: `python -m benchmarks [PART ...]`. docs/performance.md explains them."""

import argparse
from pkgutil import resolve_name

from benchmarks.fresh import fresh, header, row


def sweeps():
    header("Problem", "Peer", "Ours", "Theirs", "Ratio")
    for part in ("panel", "network", "large_panel"):
        fresh(f"feature_speed:{part}")
    for part in ("sweeps", "messages_and_paths", "effective_draws"):
        fresh(f"markov_speed:{part}")


def extremes():
    header("Case", "Time (s)", "Memory (GB)")
    for case in ("counts_model", "vandebunt", "thousand_nodes", "million_steps"):
        row(case, *fresh(f"extremes:{case}").values())


def _main_of(module):
    return lambda: resolve_name(f"benchmarks.{module}:main")()


PARTS = {name: _main_of(name) for name in ("interfaces", "scaling", "variational")}
PARTS |= {"sweeps": sweeps, "extremes": extremes}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    for name in parser.parse_args().parts:
        PARTS[name]()
