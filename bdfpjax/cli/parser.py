"""The command line's options."""

import argparse
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bdfpjax.fit.hmm_input import FAMILIES

FORMATS = ("table", "npy", "siena", "chromhmm", "bedgraph", "abf")
COMMANDS = {
    "features": (
        "find features that are born and die in a panel",
        "counts.csv --time hour --object gene --variable genotype --value count --average --log",
        "expression.tsv --wide",
        "panel.npy --times 0 2 4 8",
    ),
    "network": (
        "find groups that form and dissolve in a network",
        "edges.csv --time snapshot --source i --target j --undirected",
        "contacts.csv --time start --end end --window 3600 --source i --target j --undirected",
        "wave1.dat wave2.dat wave3.dat --link-values 1 2 --missing 9",
    ),
    "hmm": (
        "find the hidden states of one or more sequences",
        "force.csv --time time_ms --time-unit ms --value force_pN",
        "recording.abf",
        "K562_chr11_binary.txt.gz --chrom-sizes hg18.sizes",
        "H3K4me3.bedGraph H3K36me3.bedGraph --emission negative_binomial",
    ),
    "chain": (
        "estimate kinetics from sequences of observed states",
        "states.csv --value macrostate --lag 50 --time-step 0.2 --time-unit ns",
        "run1.npy run2.npy --lag 10",
    ),
}


def _positive(kind: type) -> Any:
    def positive_number(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise ValueError
        return kind(text)

    return positive_number


def _add_columns(add: Any, name: str) -> None:
    column, several = {"metavar": "COLUMN"}, {"metavar": "COLUMN", "nargs": "+"}
    add("--time", **column, help="numbers or dates")
    if name != "network":
        add("--value", **several, help="the measurements or states; needed if more than one column is left")
    if name in ("features", "network"):
        add("--times", nargs="+", metavar="TIME", help="for arrays and matrices, which have no time column")
    if name == "features":
        add("--object", **column, help="the gene, person or other object")
        add("--variable", **column, help="optional: what was measured, or under which condition")
        add("--wide", action="store_true", help="the table has a row for each object and a column for each time")
        add("--average", action="store_true", help="average replicates")
        add("--log", action="store_true", help="fit log2(1 + value), as counts need")
    elif name == "network":
        add("--source", **column, help="one end of each edge")
        add("--target", **column, help="the other end")
        add("--link", **column, help="optional: 1 or 0, or codes")
        add("--link-values", nargs="+", type=float, metavar="CODE", help="the codes that count as a link")
        add("--directed", action="store_true", default=None, help="keep the two directions apart")
        add("--undirected", action="store_false", default=None, dest="directed", help="a link either way is a link")
        add("--window", help="group the times into windows of this length, such as 3600 or, for dates, 7D")
        add("--end", **column, help="with --window, when each spell ends")
    else:
        add("--by", **several, help="what tells the sequences apart; each file is a sequence too")
        add("--time-step", type=_positive(float), help="the time between steps, if there is no time column")
    if name == "hmm":
        add("--emission", choices=FAMILIES, help="default: gaussian, or bernoulli for ChromHMM files")
        add("--bin-size", type=_positive(int), help="in bp, for bedGraph and ChromHMM files")
        add("--chrom-sizes", type=Path, metavar="FILE", help="lines of chromosome and length, to clip the BED files")
    if name == "chain":
        add("--lag", type=_positive(int), default=1, help="the steps that one transition spans (default: 1)")


def _add_fit(command: argparse.ArgumentParser, name: str) -> None:
    command.add_argument("files", nargs="+", type=Path, metavar="FILE")
    command.add_argument("--out", type=Path, metavar="FOLDER", help="default: the first file's name with -bdfpjax")
    command.add_argument("--force", action="store_true", help="replace the results that are in the folder")
    command.add_argument("--check", action="store_true", help="only print the data as they were read")
    _add_columns(
        command.add_argument_group("data (a column called time, value, ... needs no option)").add_argument, name
    )

    add = command.add_argument_group("reading").add_argument
    add("--where", nargs="+", default=[], metavar="COLUMN=VALUE", help="use only these rows")
    add("--missing", nargs="+", default=[], metavar="TEXT", help="further spellings of a missing value, such as -999")
    add("--time-unit", default="", metavar="NAME", help="what to call the unit of time")
    add("--decimal", choices=list(".,"), metavar="MARK", help="the decimal mark, if the file leaves it in doubt")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, if the file leaves it in doubt")
    add("--encoding", default="utf-8-sig", help="default: UTF-8")
    add("--format", choices=FORMATS, help="default: from each file's name")

    add = command.add_argument_group("sampling").add_argument
    add("--prior", choices=("bdfp", "bep", "ibp") if name in ("features", "network") else ("shgp", "hgp", "hdp"))
    add("--truncation", type=_positive(float if name in ("features", "network") else int), help="see the manual")
    add("--preset", choices=["paper"], help="the paper's model, with none of our additions")
    if name in ("features", "hmm"):
        add("--method", choices=["mcmc", "svi"], help="svi is a fast approximation; resume then runs MCMC from it")
    add("--warmup", type=int, dest="num_warmup", metavar="N", help="sweeps of warm-up")
    add("--samples", type=int, dest="num_samples", metavar="N", help="exactly this many draws in each chain")
    add("--max-samples", type=int, metavar="N", help="without --samples, the most draws that convergence may take")
    add("--chains", type=int, dest="num_chains", metavar="N", help="default: 4")
    add("--seed", type=int, help="default: 0")
    add("--quiet", action="store_true", help="show no progress bar")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bdfpjax", description="Bayesian nonparametric models of sequential data.")
    parser.add_argument("--version", action="version", version=version("bdfpjax"))
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    for name, (purpose, *examples) in COMMANDS.items():
        epilog = "examples:\n" + "\n".join(f"  bdfpjax {name} {example}" for example in examples)
        description = f"{purpose.capitalize()}. Writes fit.nc, CSV tables and report.html to a folder."
        layout = argparse.RawDescriptionHelpFormatter
        _add_fit(
            commands.add_parser(name, help=purpose, description=description, epilog=epilog, formatter_class=layout),
            name,
        )

    resume = commands.add_parser("resume", help="finish an interrupted fit, or take more draws")
    resume.add_argument("--samples", type=int, dest="num_samples", metavar="N", help="this many more draws")
    resume.add_argument("--quiet", action="store_true", help="show no progress bar")
    for command in (resume, commands.add_parser("report", help="write a saved fit's tables and report again")):
        command.add_argument("folder", type=Path, metavar="FOLDER", help="one that holds fit.nc")

    demo = commands.add_parser("demo", help="simulate a panel, fit it, print what was recovered and write a figure")
    demo.add_argument("--figure", type=Path, default=Path("bdfpjax-demo.png"), help="default: %(default)s")
    demo.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    return parser
