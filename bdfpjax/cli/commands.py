"""What each command does."""

import math
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from bdfpjax.cli.demo import demo
from bdfpjax.cli.network_files import read_network
from bdfpjax.cli.panel_files import read_panel
from bdfpjax.cli.parser import build_parser
from bdfpjax.cli.sequence_files import read_sequences
from bdfpjax.cli.sources import file_format, stem
from bdfpjax.fit.chain import fit_chain
from bdfpjax.fit.convergence import ConvergenceWarning
from bdfpjax.fit.features import fit_features
from bdfpjax.fit.hmm import fit_hmm
from bdfpjax.fit.network import fit_network
from bdfpjax.fit.sampling import Run, load

FIT_FILE = "fit.nc"
FITS: dict[str, tuple[Callable[[Namespace], Any], Callable[..., Any]]] = {
    "features": (read_panel, fit_features),
    "network": (read_network, fit_network),
    "hmm": (read_sequences, fit_hmm),
    "chain": (read_sequences, fit_chain),
}
SETTINGS = "prior truncation preset method num_warmup num_samples max_samples num_chains seed lag emission".split()  # noqa: SIM905
INTERRUPTED = 130


def _describe(y: Any) -> str:
    arrays: list[xr.DataArray] = y if isinstance(y, list) else [y]
    sizes = [sum(map(len, arrays)), *arrays[0].shape[1:]]
    shape = " x ".join(f"{size:,} ({dim})" for size, dim in zip(sizes, arrays[0].dims, strict=True))
    missing = sum(int(each.isnull().sum()) for each in arrays) / max(math.prod(sizes), 1)
    return f"Read {shape}{f' in {len(arrays)} sequences' * (len(arrays) > 1)}, with {missing:.1%} missing."


def _write_results(fit: Any, folder: Path) -> int:
    if isinstance(fit, Run):
        raise ValueError(f"The fit has no draws yet. Finish it with: bdfpjax resume {folder}")
    print(f"{repr(fit)[1:-1]}\n{fit.convergence}\nSaved {folder / FIT_FILE}", flush=True)
    if not fit.finished:
        print(f"The run is unfinished. Go on with: bdfpjax resume {folder}")
    fit.export(folder, folder.resolve().name)
    print(f"Wrote the tables and {folder / 'report.html'}")
    return 0


def _after_sampling(fit: Any, folder: Path) -> int:
    fit.save(folder / FIT_FILE)  # unlike a checkpoint, this fails loudly
    if not fit.finished:
        raise KeyboardInterrupt
    return _write_results(fit, folder)


def _fit(options: Namespace) -> int:
    read, fit = FITS[options.command]
    options.folder = folder = options.out or Path(f"{stem(options.files[0])}-bdfpjax")
    if not (options.check or options.force) and folder.is_dir() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose another --out, or give --force to replace the results in it.")
    if any(path.resolve().parent == folder.resolve() for path in options.files) and not options.check:
        raise ValueError(f"{folder} holds the data, which a table of results could replace. Choose another --out.")
    y = read(options)
    print(_describe(y), flush=True)
    if options.check:
        print(*(each.to_series().to_string(max_rows=200) for each in (y if isinstance(y, list) else [y])[:5]), sep="\n")
        return 0
    settings = {"emission": "bernoulli"} if file_format(options) == "chromhmm" else {}
    settings |= {name: value for name, value in vars(options).items() if name in SETTINGS and value is not None}
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        result = fit(y, **settings, progress_bar=not options.quiet, checkpoint=folder / FIT_FILE)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
    return _after_sampling(result, folder)


def _run(options: Namespace) -> int:
    if options.command == "demo":
        demo(options.figure, options.seed)
        return 0
    if options.command in FITS:
        return _fit(options)
    fit = load(path := options.folder / FIT_FILE)
    if options.command == "report":
        return _write_results(fit, options.folder)
    return _after_sampling(
        fit.resume(options.num_samples, checkpoint=path, progress_bar=not options.quiet), options.folder
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = build_parser()
    options = parser.parse_args(arguments)
    with warnings.catch_warnings():
        # The verdict is printed anyway, and libraries' notices are not for this program's users.
        for category in (ConvergenceWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
        try:
            return _run(options)
        except (ValueError, OSError, MemoryError, FloatingPointError, LookupError) as error:
            parser.exit(2, f"bdfpjax: {error}\n")
        except KeyboardInterrupt:
            folder = getattr(options, "folder", None)
            saved = folder is not None and (folder / FIT_FILE).exists()
            print(f"\nInterrupted. Go on with: bdfpjax resume {folder}" if saved else "\nInterrupted.", file=sys.stderr)
            return INTERRUPTED
