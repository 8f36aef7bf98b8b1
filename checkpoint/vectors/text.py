"""Reads CSV and TSV files as people save them. The cells themselves are parsed by pyarrow."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dynamic_embedding.checkpoint import files
from dynamic_embedding.checkpoint.vectors.blocks import (
    Block,
    arrow,
    choose_columns,
    id_columns,
    is_hash,
)
from dynamic_embedding.storage import chunk_rows

_SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"
_ROUNDED = r"-?[0-9]([.,][0-9]+)?[eE]\+[0-9]+"
_BLANK = re.compile(r'[\s,;|:"]*')
_HEAD = 100  # Lines from which the layout is judged.
Line = tuple[int, str]


class _Layout(NamedTuple):
    separator: str
    start: int  # Of the lines that are not blank, the first with data.
    width: int
    id_column: int
    value_columns: list[int]
    must_be_empty: list[int]
    are_hashes: bool


def read(path: str, dim: int, strings: bool) -> Iterator[Block]:
    with files.opened(path) as file:
        is_utf16 = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
        file.seek(0)
        text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        lines = (
            (n, line.rstrip("\n")) for n, line in enumerate(text, 1) if not _BLANK.fullmatch(line)
        )
        if not (head := list(itertools.islice(lines, _HEAD))):
            return
        layout = _find_layout(head, dim)
        rows = itertools.chain(head[layout.start :], lines)
        while some := list(itertools.islice(rows, chunk_rows([4 * layout.width]))):
            yield _parse(some, layout, strings)


def _plain(line: str, separator: str) -> tuple[str, str]:
    """Returns the line with a separator of one character, and that character."""
    if separator == " ":
        return " ".join(line.split()), " "
    return (line.replace("::", "\x1f"), "\x1f") if separator == "::" else (line, separator)


def _cells(line: str, separator: str) -> list[str]:
    line, character = _plain(line, separator)
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=character))]
    except csv.Error:
        return [line]


def _numbers(cells: list[str]) -> list[str]:
    return [cell for cell in cells if re.fullmatch(_NUMBER, cell)]


def _is_header(cells: list[str]) -> bool:
    numbers = _numbers(cells)
    if not numbers:
        return sum(map(bool, cells)) > 1
    # pandas names columns 0, 1, 2...
    counts = [{str(n + first) for n in range(len(numbers))} for first in (0, 1)]
    named = "" in cells[:1] or any(
        re.search(r"(?i:(^|_| )(id|key|id_hash)s?$)|I[dD]$", c) for c in cells
    )
    return set(numbers) in counts and named


def _find_layout(head: list[Line], dim: int) -> _Layout:
    def fit(separator: str) -> tuple[int, int]:
        rows = [_cells(line, separator) for _, line in head]
        return sum(len(r) > dim and len(_numbers(r)) >= dim for r in rows), len(_numbers(rows[-1]))

    separator = max(_SEPARATORS, key=fit)
    rows = [_cells(line, separator) for _, line in head]
    # A title may hold a number, such as a year. Data has a number in most of its cells.
    is_data = [
        not _is_header(r)
        and len(_numbers(r)) > (len(r) > 1 and dim > 1)
        and 2 * len(_numbers(r)) >= min(len(r), 2 * dim)
        for r in rows
    ]
    first = is_data.index(True) if any(is_data) else len(rows)
    if (
        header := max(
            (
                i
                for i in range(first)
                if _is_header(rows[i]) and (len(rows[i]) > dim or id_columns(rows[i]))
            ),
            default=None,
        )
    ) is None:
        start = next((i for i, row in enumerate(rows) if _numbers(row)), 0)
        width = max(dim + 1, len(rows[start]))
        if len(given := [cell for cell in rows[start][1:] if cell]) > dim:
            raise ValueError(
                f"line {head[start][0]} has {len(given)} values, but the table has width {dim}."
            )
        values = list(range(1, dim + 1))
        return _Layout(separator, start, width, 0, values, list(range(dim + 1, width)), False)
    names = rows[header]
    try:
        ids, values = choose_columns(names, dim)
    except ValueError as error:
        raise ValueError(f"line {head[header][0]}: {error}") from None
    unnamed = [place for place, name in enumerate(names) if place and not name]
    return _Layout(separator, header + 1, len(names), ids, values, unnamed, is_hash(names[ids]))


def _parse(lines: list[Line], layout: _Layout, strings: bool) -> Block:
    places, compute = np.array([number for number, _ in lines]), arrow("compute")
    columns = _split(lines, layout)

    def require(column: Any, pattern: str, problem: str, matches: bool = True) -> None:
        found = compute.match_substring_regex(column, f"^(?:{pattern})$")
        if (row := compute.index(found, not matches).as_py()) >= 0:
            raise ValueError(f"line {places[row]}: {problem.format(column[row].as_py())}")

    def trimmed(place: int) -> Any:
        return compute.utf8_trim_whitespace(columns[place])

    advice = "Save the ids as text from their source."
    require(
        trimmed(layout.id_column),
        _ROUNDED,
        f"the id {{!r}} has been rounded, as by a spreadsheet. {advice}",
        False,
    )
    if strings and not layout.are_hashes:
        require(columns[layout.id_column], "[^\ufffd]+", "the id {!r} is empty or is not UTF-8.")
        ids = columns[layout.id_column].to_numpy()
    else:
        require(
            trimmed(layout.id_column),
            "[-+]?[0-9]+",
            "the id {!r} is not a whole number in plain digits.",
        )
        ids = _integers(compute.utf8_ltrim(trimmed(layout.id_column), "+"), places)
    for place in layout.must_be_empty:
        require(trimmed(place), "", "{!r} stands beyond the last column.")
    vectors = np.empty([len(lines), len(layout.value_columns)], np.float64)
    for i, place in enumerate(layout.value_columns):
        pattern = _NUMBER.replace("[.,]", r"\.") if layout.separator == "," else _NUMBER
        require(cells := trimmed(place), pattern, f"value {i + 1} is {{!r}}, not a finite number.")
        vectors[:, i] = compute.replace_substring(cells, ",", ".").cast("float64").to_numpy()
    return Block(ids, vectors, places, layout.are_hashes)


def _split(lines: list[Line], layout: _Layout) -> list[Any]:
    """Returns the cells as columns of strings."""
    pyarrow, reader, names = arrow(), arrow("csv"), [str(place) for place in range(layout.width)]
    data = "\n".join(_plain(line, layout.separator)[0] for _, line in lines).encode()
    try:
        table = reader.read_csv(
            pyarrow.BufferReader(data),
            reader.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            reader.ParseOptions(delimiter=_plain("", layout.separator)[1]),
            reader.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )
        if len(table) == len(lines):
            return table.columns
    except pyarrow.ArrowInvalid:
        pass
    for number, line in lines:
        if line.count('"') % 2:
            raise ValueError(f"line {number} has a quotation mark that is not closed.")
        if (count := len(_cells(line, layout.separator))) != layout.width:
            kind = "short" if count < layout.width else "long"
            raise ValueError(
                f"line {number} is too {kind}: it has {count} columns, not {layout.width}."
            )
    raise ValueError(f"lines {lines[0][0]} to {lines[-1][0]} are not one row each.")


def _integers(digits: Any, places: np.ndarray) -> np.ndarray:
    try:
        return digits.cast("int64").to_numpy()
    except arrow().ArrowInvalid:
        cells = digits.to_pylist()
        row = next(i for i, cell in enumerate(cells) if not -(2**63) <= int(cell) < 2**63)
        raise ValueError(
            f"line {places[row]}: the id {cells[row]} does not fit in an int64."
        ) from None
