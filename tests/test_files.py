"""The command line's readers."""

import csv
import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
import pyabf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bdfpjax.cli import commands
from bdfpjax.cli.parser import build_parser
from bdfpjax.inputs.sequences import take_labels


def read(command, files, *options):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
        parsed = build_parser().parse_args([command, *(str(Path(folder, name)) for name in files), *options])
        result = commands.FITS[command][0](parsed)
        return [each.copy(deep=True) for each in result] if isinstance(result, list) else result.copy(deep=True)


@st.composite
def spelt(draw, rows):
    """A table as some program might save it."""
    separator, gap = (
        draw(st.sampled_from(",;\t|")),
        draw(st.sampled_from(["", "NA", "nan", "N/A", "#N/A", "null", "-", "?"])),
    )
    mark = draw(st.sampled_from(".,"))
    header, *body = [
        [gap if cell is None else f"{cell:.2f}".replace(".", mark) if isinstance(cell, float) else cell for cell in row]
        for row in rows
    ]
    title = draw(
        st.sampled_from([[], [["Results"]], [["Run of 3 May"] + [""] * (len(header) - 1), []], [["# a note"]]])
    )
    for position in draw(st.lists(st.integers(0, len(body)), max_size=3)):
        body.insert(position, draw(st.sampled_from([[], [""] * len(header)])))
    spare = [""] * draw(st.integers(0, 1))
    quoting, ending = (
        draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        draw(st.sampled_from(["\n", "\r\n", "\r"])),
    )
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=ending)
    writer.writerows(
        [
            *title,
            *(
                row and row + spare
                for row in [[draw(st.sampled_from([str, str.upper]))(name) for name in header], *body]
            ),
        ]
    )
    content = text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))
    return draw(st.sampled_from([{"a.csv": content}, {"a.TXT.gz": gzip.compress(content)}]))


NAMES = ["007", "<b>x</b>", "=1+1", "NA", "a,b", "é"]
VALUES = [[1.5, None, -0.25, 1200.0, 3.0, 0.75], [2.5, 0.5, None, -4.0, 1.25, 8.0]]
PANEL = [["time", "object", "value"]]
PANEL += [
    [time, name, value]
    for time, row in zip([0.5, 2.0], VALUES, strict=True)
    for name, value in zip(NAMES, row, strict=True)
]
WIDE = [["gene", "0", "4"], *map(list, zip(NAMES, *VALUES, strict=True))]


@given(spelt(PANEL), spelt(WIDE))
def test_a_panel_however_it_was_saved(long, wide):
    for y, times in [(read("features", long), [0.5, 2]), (read("features", wide, "--wide"), [0, 4])]:
        np.testing.assert_array_equal(y[..., 0], np.array(VALUES, float))
        assert list(y[y.dims[1]]) == NAMES and list(y[y.dims[0]]) == times


@given(spelt([["time", "source", "target", "link"], [1, "a", 7, 1], [1, 7, "a", 0], [2, "a", 7, None], [2, 7, "a", 1]]))
def test_an_edge_list_however_it_was_saved(files):
    np.testing.assert_array_equal(read("network", files), [[[np.nan, 0], [1, np.nan]], [[np.nan, 1], [np.nan, np.nan]]])


@given(spelt([["time", "state", "force"], [0.0, 3, 1.5], [0.5, None, None], [1.0, 12, -2.0], [2.0, 3, 0.25]]))
def test_sequences_however_they_were_saved(files):
    np.testing.assert_array_equal(read("hmm", files, "--value", "force")[0], [1.5, np.nan, -2, np.nan, 0.25])
    np.testing.assert_array_equal(read("chain", files, "--value", "state")[0], [3, np.nan, 12, np.nan, 3])


def test_one_column_with_decimal_commas():
    np.testing.assert_array_equal(read("hmm", {"a.csv": "force\n1,5\n-2,25\nNA\n3\n\n"})[0], [1.5, -2.25, np.nan, 3])
    np.testing.assert_array_equal(read("hmm", {"a.csv": 'force\n1\n""\n3\n'})[0], [1, np.nan, 3])


@pytest.mark.parametrize("header", ["0\t4", "\t0\t4", "# made by hand\n#gene\t0\t4"])
def test_wide_tables_with_no_name_for_the_first_column(header):
    y = read("features", {"a.txt": f"{header}\nx\t1\t2\ny\t3\t4\n"}, "--wide")
    assert y[..., 0].values.tolist() == [[1, 3], [2, 4]] and list(y[y.dims[0]]) == [0, 4]


def test_names_that_look_alike():
    assert len(set(read("chain", {"a.csv": "state\n\u00e9\ne\u0301\n"})[0].values)) == 1
    with pytest.warns(UserWarning, match="'Open' on line 4 and 'open' are taken to be different"):
        read("chain", {"a.csv": "state\nopen\nshut\nOpen\n"})


@pytest.mark.parametrize(
    "dates",
    [
        ["2024-03-01", "2024-03-13"],
        ["01/03/2024", "13/03/2024"],
        ["3/1/2024", "3/13/2024"],
        ["1 Mar 2024", "13 Mar 2024"],
        ["01.03.2024", "13.03.2024"],
    ],
)
def test_dates(dates):
    y = read("features", {"a.csv": "time,object,value\n{},a,1\n{},a,2\n".format(*dates)})
    np.testing.assert_array_equal(y.time, np.array(["2024-03-01", "2024-03-13"], "datetime64[D]"))


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        ("features", "time,object,value\n01/02/2024,a,1\n03/02/2024,a,2\n", "Line 2 .* day or the month"),
        ("features", "time\tobject\tvalue\n1\ta\t1,234\n", "Line 2 .* decimals or thousands"),
        ("features", "time;object;value\n1;a;1.234\n", "Line 2 .* decimals or thousands"),
        ("features", "time;object;value\n1;a;1,5\n2;a;1.234\n", "Line 3 has '1.234'"),
        ("features", "time,object,value\n1,a,1\n2,a,1,5\n3,a,2\n4,a,2\n", "Line 3 has 4 cells"),
        ("features", "time,object,value\n1,a,1\n3,a,2\n2,a", "Line 4 has 2 cells"),
        ("features", "time,object,value\n1,a,1\n2,a,<0.1\n", "Line 3 has '<0.1' in column 'value'"),
        ("features", "time,object,value\n1,a,inf\n", "Line 2 .* not finite"),
        ("features", "time,object,value\n1,a,1\n\n1,a,2\n", "line 2 and line 4"),
        ("features", "time,object,x,replicate\n1,a,1,1\n", "--value"),
        ("features", "time,object,value\n1,é,1\n".encode("cp1252"), "--encoding"),
        ("features", "time,object,value\n1,a,1\n".encode("utf-16-le"), "UTF-16"),
        ("features", "", "empty"),
        ("hmm", "1.5\n2.5\n", "no header"),
        ("hmm", "time,value\n1,2,5\n2,3,5\n", "Line 2 has 3 cells"),
        ("hmm", "x\n1.5\n\n2.5\n", "Line 3 is empty"),
        ("hmm", "x\n\n1.5\n2.5\n", "Line 2 is empty"),
        ("network", "time,source,target\n1,a,b\n1,,a\n", "'source' is empty in line 3"),
        ("hmm", "My trace\nx\n1.5\n2.5\n", "Line 2 has 'x'"),
        ("chain", "My run\nstate\n1\n2\n1\n", "Line 2 has 'state'"),
        ("network", "time,source,target\n1,a,b\n", "may be directed or not"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(command, content, message):
    with pytest.raises(ValueError, match=message):
        read(command, {"a.csv": content})


def test_siena_matrices():
    files = {"w1.DAT": "9 1 4\r\n0 9 6\r\n2 11 9\r\n", "w2.dat": "9 0 10\n\n9 9 9\n1 0 9\n"}
    y = read("network", files, "--link-values", "1", "2", "--missing", "6", "9", "--times", "0", "3")
    nan = np.nan
    np.testing.assert_array_equal(y, [[[nan, 1, 0], [0, nan, nan], [1, 1, nan]], [[nan, 0, 0], [nan] * 3, [1, 0, nan]]])
    with pytest.raises(ValueError, match="code 4 in row 1, column 3"):
        read("network", files)
    with pytest.raises(ValueError, match="Line 2 has 2 entries"):
        read("network", {"w.dat": "0 1 0\n1 0\n0 0 0\n"})


def test_chromhmm_files():
    files = {"a_binary.txt": "K562\tchr1\r\nA\tB\r\n0\t1\r\n2\t0\r\n", "b_binary.txt": "K562\tchr2\nB\tA\n1\t0\n"}
    (first, second), names = take_labels("y", read("hmm", files), None)
    np.testing.assert_array_equal(np.r_[first, second], [[0, 1], [np.nan, 0], [0, 1]])
    assert names.time_step == 200 and [(track.sample, track.chrom) for track in names.tracks] == [
        ("K562", "chr1"),
        ("K562", "chr2"),
    ]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 30), st.integers(0, 9)), min_size=1, max_size=12),
    st.integers(1, 20),
)
def test_bedgraph_bins_are_means_over_covered_bases(intervals, width):
    bases, lines = [], ["track type=bedGraph"]
    for gap, length, value in intervals:
        lines.append(f"chr1\t{len(bases) + 10 * gap}\t{len(bases) + 10 * gap + length}\t{value}")
        bases += [np.nan] * (10 * gap) + [value] * length
    (y,) = read("hmm", {"a.bedGraph": "\n".join(lines)}, "--bin-size", str(width))
    expected = (
        np.ma.masked_invalid(np.pad(np.array(bases, float), (0, -len(bases) % width), constant_values=np.nan))
        .reshape(-1, width)
        .mean(1)
    )
    np.testing.assert_allclose(y[:, 0], expected.filled(np.nan)[int(y.start[0]) // width :])
    assert y.end == len(bases)


def test_arrays_and_axon_files(tmp_path):
    signal = np.random.default_rng(0).normal(size=(2, 2000))
    np.save(content := io.BytesIO(), signal.T)
    np.testing.assert_array_equal(read("hmm", {"a.npy": content.getvalue()})[0], signal.T)
    pyabf.abfWriter.writeABF1(signal, str(tmp_path / "a.abf"), 10_000, "pA")
    sweeps, names = take_labels("y", read("hmm", {"a.abf": (tmp_path / "a.abf").read_bytes()}), None)
    np.testing.assert_allclose(np.squeeze(sweeps), signal, atol=1e-3)
    assert (names.time_step, names.clock.unit, names.labels.units) == (1e-4, "seconds", "pA")
    for name in ("a.npy", "a.abf", "a.csv.gz"):
        with pytest.raises(ValueError, match="not a whole"):
            read("hmm", {name: content.getvalue()[:500]})
