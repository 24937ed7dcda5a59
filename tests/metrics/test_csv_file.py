import codecs
import csv
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from vllm_plugin_zero.metrics.csv_file import append_row

ROW = {"model": "m", "ms": 1.5, "absent": None}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.csv"


def test_new_columns_are_merged(path):
    append_row(path, ROW)
    append_row(path, {"model": "a,b", "K": 3, "ms": 2.0})
    assert path.read_text() == 'model,ms,absent,K\nm,1.5,,\n"a,b",2,,3\n'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b"model,ms,absent\nm,1.5,\n"),
        (b"model,ms\nold,2", b"model,ms,absent\nold,2,\nm,1.5,\n"),
        (
            codecs.BOM_UTF8 + b"model,ms\r\nold,2\r\n",
            codecs.BOM_UTF8 + b"model,ms,absent\r\nold,2,\r\nm,1.5,\r\n",
        ),
        (b"ms;model\n2,25;old\n", b"ms;model;absent\n2,25;old;\n1,5;m;\n"),
        (b"ms;model\n2.25;old\n", b"ms;model;absent\n2.25;old;\n1.5;m;\n"),
        (
            b"My model, run 2\n\nmodel;ms\nold;2,5\n",
            b"My model, run 2\n\nmodel;ms;absent\nold;2,5;\nm;1,5;\n",
        ),
        (
            b"Model,old,\nmodel,ms,note\nold,2,\n",
            b"Model,old,\nmodel,ms,note,absent\nold,2,,\nm,1.5,,\n",
        ),
        (b"sep=;\nmodel\nold\n", b"sep=;\nmodel;ms;absent\nold;;\nm;1.5;\n"),
        (
            b'\n Model ,note,,\n\nold,"two\nlines"\n,,,\n',
            b'\n Model ,note,,,ms,absent\n\nold,"two\nlines",,,,\n,,,\nm,,,,1.5,\n',
        ),
        (
            "model\tms\r\nöld\t2\r\n".encode("utf-16"),
            "model\tms\tabsent\r\nöld\t2\t\r\nm\t1.5\t\r\n".encode("utf-16"),
        ),
    ],
)
def test_a_spreadsheets_file_keeps_its_rows_and_its_style(path, before, after):
    path.write_bytes(before)
    append_row(path, ROW)
    assert path.read_bytes() == after


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("model\nöld\n".encode("cp1252"), "not UTF-8"),
        (b"PK\x03\x04\x00\x00", "NUL bytes"),
        (b"My model\nname,ms\n", "no 'model' column"),
        (b"model,ms\nold,1,5\n", "row 2 is longer than the header"),
        (b"model,ms,ms\n", "column 'ms' twice"),
        (b'model,ms\n"old,1\n', "unexpected end of data"),
    ],
)
def test_a_file_that_cannot_be_merged_is_left_untouched(path, before, cause):
    path.write_bytes(before)
    with pytest.raises(ValueError, match=f"metrics.csv: .*{cause}"):
        append_row(path, ROW)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@SUM(A1)", " =x"])
def test_text_is_never_a_formula(path, name):
    for _ in range(2):
        append_row(path, {"model": name, name: -1.5})
    with path.open() as file:
        assert list(csv.reader(file)) == [
            ["model", f"'{name}"],
            *[[f"'{name}", "-1.5"]] * 2,
        ]


def test_writers_at_the_same_time_lose_no_row(path):
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        list(pool.map(append_row, [path] * 40, [{"model": str(i)} for i in range(40)]))
    assert sorted(map(int, path.read_text().split()[1:])) == list(range(40))
