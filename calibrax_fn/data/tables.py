"""Columns of text from a CSV file, as people and spreadsheets save one."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from jaxtyping import Shaped

from calibrax_fn._contract.types import typechecked

FilePath: TypeAlias = str | os.PathLike
Texts: TypeAlias = Shaped[np.ndarray, "rows"]

_DELIMITERS = ",;\t|"
_LINES_TO_HEADER = 100


@typechecked
def read_table(
    file: FilePath, *columns: str, allow_empty: Sequence[str] = (), encoding: str = "utf-8-sig"
) -> dict[str, Texts]:
    """The named columns of a CSV file, each as an array of Python strings.

    The header is the first line that names all the columns, in any letter case, between commas,
    semicolons, tabs or bars. Lines above it, empty rows and spaces around a cell are ignored. No
    cell is interpreted: `NA` and `007` stay as they are.

    Args:
        file: The table.
        columns: The columns to read, which are the keys of the result.
        allow_empty: Those of them that may have empty cells. In the others, one is an error.
        encoding: The default reads UTF-8, with or without a byte-order mark.

    >>> _ = Path("queries.csv").write_text("Text;Intent\\nWhere is my card?;007\\n")
    >>> data.read_table("queries.csv", "text", "intent")["intent"].tolist()
    ['007']
    """
    if not columns:
        raise TypeError('Name the columns to read, as in `read_table(file, "text", "label")`.')
    try:
        text = Path(file).read_text(encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{file} is not text in the encoding {encoding} ({error}). Save it as CSV UTF-8, or "
            'pass its `encoding`, such as "cp1252" or "utf-16".'
        ) from error
    lines = list(io.StringIO(text.replace("\N{NO-BREAK SPACE}", " ")))
    start, delimiter, header = _find_header(file, lines, columns)
    places = {name: header.index(plain(name)) for name in columns}
    table: dict[str, list[str]] = {name: [] for name in columns}
    for line, cells in _rows(file, lines, start, delimiter):
        # Files that were joined end to end repeat their header.
        if plain(cells[0]) == header[0] and list(map(plain, cells)) == header:
            continue
        if len(cells) > len(header):
            raise ValueError(
                f"Line {line} of {file} has {len(cells)} cells, but the header has {len(header)}. "
                f"A cell that holds {delimiter!r} must be in double quotes."
            )
        for name, place in places.items():
            cell = cells[place] if place < len(cells) else ""
            if not cell and name not in allow_empty:
                raise ValueError(f"Line {line} of {file} has no {name!r}: {lines[line - 1]!r:.80}")
            table[name].append(cell)
    if not table[columns[0]]:
        raise ValueError(f"{file} has no rows below its header.")
    return {name: np.array(cells, object) for name, cells in table.items()}


def plain(name: str) -> str:
    """A name without the accidents of typing, such that `Class Name:` is `class_name`."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".:")
    return re.sub(r"[\s_-]+", "_", folded)


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(
    file: FilePath, lines: list[str], columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The header's place among the lines, its delimiter, and its plain names."""
    wanted, nearest = set(map(plain, columns)), []
    for (start, line), delimiter in itertools.product(
        enumerate(lines[:_LINES_TO_HEADER]), _DELIMITERS
    ):
        line = line[: csv.field_size_limit()]
        cells = _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        header = list(map(plain, cells))
        if wanted.issubset(header):
            if twice := [name for name in columns if header.count(plain(name)) > 1]:
                raise ValueError(f"{file} has more than one column named {twice[0]!r}.")
            return start, delimiter, header
        nearest.append((len(wanted.intersection(header)), len(cells) > 1, cells))
    *_, found = max(nearest, key=lambda guess: guess[:2], default=([],))
    missing = [name for name in columns if plain(name) not in map(plain, found)]
    raise ValueError(
        f"{file} has no column {' or '.join(map(repr, missing))}. The line most like a header, "
        f"with commas, semicolons, tabs or bars between its names, has {found!r:.300}."
    )


def _rows(
    file: FilePath, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows from the header on that are not empty, each with the number of its first line."""
    # Unless it is strict, the reader lets an unclosed quote swallow the rows that follow.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in map(_trimmed, reader):
            if cells:
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"The row at line {line} of {file} cannot be read ({error}). A cell that opens with a "
            "double quote must end with one, and those inside it must be doubled."
        ) from error
