"""Appends a row to a CSV file that other runs, or a spreadsheet, may have saved."""

import codecs
import csv
import fcntl
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass
class _Sheet:
    """A file's cells, and its way of writing them."""

    rows: list[list[str]] = field(default_factory=list)
    mark: bytes = b""
    preamble: str = ""
    delimiter: str = ","
    newline: str = "\n"

    def encode(self) -> bytes:
        text = io.StringIO(newline="")
        text.write(self.preamble)
        for row in self.rows:
            # With both characters as terminator, a cell that holds either is quoted.
            line = io.StringIO(newline="")
            csv.writer(line, delimiter=self.delimiter, lineterminator="\r\n").writerow(
                row
            )
            text.write(line.getvalue()[:-2] + self.newline)
        return self.mark + text.getvalue().encode(
            _BYTE_ORDER_MARKS.get(self.mark, "utf-8")
        )


def append_row(filename: str | os.PathLike[str], row: Mapping[str, Any]) -> None:
    """Add `row`, and any columns that are new. On an error the file is untouched."""
    path = Path(filename).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Data-parallel ranks may share the file.
        try:
            sheet = _parse(path.read_bytes(), row) if path.exists() else _Sheet()
            _merge(sheet, row)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"cannot append to {filename}: {error}") from None
        _write(path, sheet.encode())
    finally:
        os.close(folder)


def _parse(data: bytes, columns: Iterable[str]) -> _Sheet:
    mark = next((mark for mark in _BYTE_ORDER_MARKS if data.startswith(mark)), b"")
    try:
        text = data[len(mark) :].decode(_BYTE_ORDER_MARKS.get(mark, "utf-8"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not a UTF-8 CSV file")
    line_end = re.search(r"\r\n|\r|\n", text)
    sheet = _Sheet(mark=mark, newline=line_end[0] if line_end else "\n")
    if hint := re.match(r"sep=(.)(\r\n|\r|\n)", text):
        sheet.preamble, sheet.delimiter, text = hint[0], hint[1], text[hint.end() :]
    else:
        _, sheet.delimiter = max(
            product(text.splitlines() or [""], ",;\t"),
            key=lambda pair: _shared(pair[0].split(pair[1]), columns),
        )
    lines = io.StringIO(text, newline="")
    sheet.rows = list(csv.reader(lines, delimiter=sheet.delimiter, strict=True))
    return sheet


def _shared(cells: list[str], columns: Iterable[str]) -> int:
    """How many of `columns` a row names. The header is the row that names the most."""
    return len({cell.strip(' "').lower() for cell in cells} & {*map(str.lower, columns)})


def _merge(sheet: _Sheet, values: Mapping[str, Any]) -> None:
    filled = [row for row in sheet.rows if any(cell.strip() for cell in row)]
    if not filled:
        sheet.rows = filled = [[]]
    header = max(filled, key=lambda row: _shared(row, values))
    body = filled[filled.index(header) + 1 :]  # Rows above the header are a title.
    names = [cell.strip().lower() for cell in header]
    if header and "model" not in names:
        raise ValueError("it has no 'model' column, so it is not a metrics file")
    for row in body:
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"row {sheet.rows.index(row) + 1} is longer than the header")

    decimal_comma = sheet.delimiter != "," and any(
        re.fullmatch(r"-?\d+,\d+", cell) for row in body for cell in row
    )
    cells = {}
    for name, value in values.items():
        title = _text(name)
        key = title.strip().lower()
        if names.count(key) > 1:
            raise ValueError(f"it has the column {name!r} twice")
        if key not in names:
            names.append(key)
            header.append(title)
        cells[names.index(key)] = _cell(value, decimal_comma)
    for row in body:
        row[:] = [*row, *[""] * len(header)][: len(header)]
    sheet.rows.append([cells.get(column, "") for column in range(len(header))])


def _text(value: str) -> str:
    """Keep a spreadsheet from taking text for a formula."""
    return f"'{value}" if re.match(r"\s*[-=+@]|[\t\r]", value) else value


def _cell(value: Any, decimal_comma: bool) -> str:
    if isinstance(value, float):
        number = f"{value:.10g}"
        return number.replace(".", ",") if decimal_comma else number
    return _text(value) if isinstance(value, str) else "" if value is None else str(value)


def _write(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that a full disk cannot cut it short."""
    if not path.exists():
        path.write_bytes(data)
        return
    if not os.access(path, os.W_OK):
        raise PermissionError(f"cannot append to {path}: it is read-only")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_bytes(data)
        shutil.copymode(path, draft)
        draft.replace(path)
