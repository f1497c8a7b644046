"""From the command line's files and options to sequences."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import xarray as xr

from bdfpjax.cli.sources import (
    each_file,
    file_format,
    in_file,
    read_array,
    read_table,
    spelling_of,
    stem,
    value_columns,
    with_time_unit,
)
from bdfpjax.files import genomes, matrices
from bdfpjax.inputs import columns
from bdfpjax.inputs.sequences import as_sequences


def _table_sequences(path: Path, options: Namespace) -> list[xr.DataArray]:
    table = read_table(path, options)
    keys, time = (
        columns.find_many(table.cells, "sequence", options.by),
        columns.find_optional(table.cells, "time", options.time),
    )
    chrom, start, end = (columns.find_optional(table.cells, role, None) for role in ("chrom", "start", "end"))
    is_genomic = chrom is not None and start is not None and time in (None, start)
    if is_genomic:
        keys, time = [*(key for key in keys if key != chrom), chrom], start
    if time is None and table.empty_lines:
        raise ValueError(
            f"Line {table.empty_lines[0]} is empty. If a step is missing there, write NA; if not, delete it."
        )
    end = end if is_genomic else None
    values = value_columns(table, options, [*keys, time, end], may_take_rest=is_genomic)
    are_labels = options.command == "chain" or options.emission == "categorical"
    if options.command == "chain" and len(values) > 1:
        raise ValueError("A chain has one column of states. Give --value just one.")
    typed = table.typed(() if are_labels else values, [time, end], keys, values if are_labels else ())
    sequences = as_sequences(typed, value=values, by=keys, time=time)
    if not is_genomic:
        return sequences
    parts = [rows for _, rows in typed.groupby(keys, sort=True)]
    # Regions of one chromosome share a BED file. Sequences that overlap are different samples.
    samples = [key for key in keys[:-1] if typed.duplicated([each for each in [*keys, time] if each != key]).any()]
    for each, rows in zip(sequences, parts, strict=True):
        each[time].attrs["units"] = "bp"
        each.attrs |= {"chrom": str(rows[chrom].iloc[0]), "end": end and int(rows[end].max())}
        each.attrs["sample"] = " ".join([*map(str, rows[samples].iloc[0]), *[stem(path)] * (len(options.files) > 1)])
    return sequences


def _array_sequence(path: Path, options: Namespace) -> list[xr.DataArray]:
    array = read_array(path, options)
    if not 1 <= array.ndim <= 2 + (options.command == "hmm"):
        raise ValueError(f"Its array has shape {array.shape}, which is not that of sequences.")
    each = list(array) if array.ndim == 2 + (options.command == "hmm") and array.shape[1:] != (1,) else [array]
    each = [own.ravel() if options.command == "chain" else own for own in each]
    return [
        xr.DataArray(own, dims=("step", "channel")[: own.ndim], attrs={"sequence": str(number) * (len(each) > 1)})
        for number, own in enumerate(each)
    ]


def _abf_sequences(path: Path, options: Namespace) -> list[xr.DataArray]:
    sweeps = matrices.read_abf(path)
    names = list(sweeps[0].channel.values)
    if not set(options.value or ()) <= set(names) or (options.value is None and len(names) > 1):
        raise ValueError(f"Say with --value which of the channels {', '.join(names)} to fit.")
    sweeps = [each.sel(channel=options.value or names) for each in sweeps]
    return [each.drop_vars("units").assign_attrs(units=", ".join(dict.fromkeys(each.units.values))) for each in sweeps]


def read_sequences(options: Namespace) -> list[xr.DataArray]:
    kind, spelling = file_format(options), spelling_of(options)
    if kind == "bedgraph":
        names = list(map(stem, options.files))
        names = names if len(set(names)) == len(names) else list(map(str, options.files))
        tracks = each_file(options, lambda path: genomes.read_bedgraph(path, spelling))
        sequences = genomes.bin_tracks(dict(zip(names, tracks, strict=True)), options.bin_size)
    elif kind == "chromhmm":
        sequences = each_file(options, lambda path: genomes.read_chromhmm(path, spelling, options.bin_size))
    else:
        read = {"table": _table_sequences, "npy": _array_sequence, "abf": _abf_sequences}[kind]
        sequences = []
        for path, each in zip(options.files, each_file(options, lambda path: read(path, options)), strict=True):
            prefix = stem(path) * (len(options.files) > 1)
            sequences += [own.assign_attrs(sequence=f"{prefix} {own.attrs['sequence']}".strip()) for own in each]
    if getattr(options, "chrom_sizes", None):
        with in_file(options.chrom_sizes):
            sizes = genomes.read_chrom_sizes(options.chrom_sizes, spelling)
            for each in sequences:
                if sizes.get(each.attrs.get("chrom", ""), 0) <= each[each.dims[0]].max():
                    raise ValueError(f"It lacks {each.attrs.get('chrom')}, or has it end before the data do.")
                each.attrs["end"] = min(sizes[each.attrs["chrom"]], each.attrs.get("end") or np.iinfo(int).max)
    for number, each in enumerate(sequences):
        if each.dims[0] not in each.coords:
            each = each.assign_coords({each.dims[0]: np.arange(len(each)) * (options.time_step or 1)})
        elif options.time_step:
            raise ValueError("The data have their own times, so leave --time-step out.")
        sequences[number] = with_time_unit(each, options)
    return sequences
