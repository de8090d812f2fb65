"""Parsing CSV and TSV text, and detecting stray quotes and delimiters that would corrupt rows."""

import collections
import contextlib
import csv
import re
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_FIELD_LIMIT = threading.Lock()
_LONGEST_CELL = 2**31 - 1
_IN_QUOTES = re.compile(r'"[^"]*"')


class Text(NamedTuple):
    """A file's name, its lines with their endings, and the delimiter between its cells."""

    name: str
    lines: list[str]
    delimiter: str


class Row(NamedTuple):
    """The cells of `lines[start:stop]`, or `None` if their quotes do not follow CSV's rules."""

    start: int
    stop: int
    cells: list[str] | None


@contextlib.contextmanager
def any_cell_size() -> Iterator[None]:
    """Lift the global cell size limit of `csv` temporarily, since other code may rely on it."""
    with _FIELD_LIMIT:
        usual = csv.field_size_limit(_LONGEST_CELL)
        try:
            yield
        finally:
            csv.field_size_limit(usual)


def header_cells(line: str, delimiter: str) -> list[str]:
    """The cells of a line that may be a header, or a title with any quotes in it."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def trimmed(cells: Sequence[str]) -> list[str]:
    """Strip the spaces around each cell, and drop the trailing empty cells."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def rows_below(text: Text, header: int, quoted: bool | None) -> list[tuple[int, list[str]]]:
    """The rows below line `header` that are not empty, each with the number of its first line."""
    names = header_cells(text.lines[header], text.delimiter)
    rows = [] if quoted is False else list(_parsed(text, header + 1))
    broken = any(row.cells is None for row in rows)
    # A program that quotes one cell quotes all that need it.
    properly_quoted = '"' in text.lines[header] or any(
        _has_needed_quotes(text, row) for row in rows
    )
    if quoted is False or (
        quoted is None and broken and not properly_quoted and text.delimiter == "\t"
    ):
        below = range(header + 1, len(text.lines))
        rows = [Row(line, line + 1, _split_literally(text, line)) for line in below]
    elif quoted is None:
        _refuse_merged(text, rows, len(names), properly_quoted)
    numbered = [
        (row.start + 1, row.cells or _cells_with_literal_quotes(text, row, quoted)) for row in rows
    ]
    numbered = [(line, cells) for line, cells in numbered if any(map(str.strip, cells))]
    _refuse_too_long(text, header, names, numbered)
    return numbered


def _parsed(text: Text, start: int) -> Iterator[Row]:
    """Parse rows as standard CSV. After a malformed row, parsing restarts on the next line."""
    while start < len(text.lines):
        first, rest = start, (text.lines[line] for line in range(start, len(text.lines)))
        # Unless it is strict, the reader lets an unclosed quote swallow the rows that follow.
        reader = csv.reader(rest, delimiter=text.delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield Row(start, first + reader.line_num, cells or [""])
                start = first + reader.line_num
        except csv.Error:
            yield Row(start, start + 1, None)
            start += 1


def _split_literally(text: Text, line: int) -> list[str]:
    return text.lines[line].rstrip("\n").split(text.delimiter)


def _has_needed_quotes(text: Text, row: Row) -> bool:
    """Whether a single-line row has a cell that needs its quotes, so that they are not stray."""
    line = text.lines[row.start]
    if row.cells is None or row.stop > row.start + 1 or '"' not in line:
        return False
    return any(text.delimiter in cell or ('"' in cell and cell not in line) for cell in row.cells)


def _cells_with_literal_quotes(text: Text, row: Row, quoted: bool | None) -> list[str]:
    """Split a row such as `"Hello" she said`. Raises if a cell could be meant as a quoted one."""
    cells = trimmed(_split_literally(text, row.start))
    opened = [cell for cell in cells if cell.startswith('"')]
    if quoted or any(cell.count('"') % 2 or cell.endswith('"') for cell in opened):
        raise ValueError(
            f"The row at line {row.start + 1} of {text.name} cannot be read. A cell that opens "
            "with a double quote must end with one, and those inside it must be doubled. If the "
            "file's quotes are all part of its texts, pass `quoted=False`."
        )
    return _split_literally(text, row.start)


def _refuse_merged(text: Text, rows: list[Row], width: int, properly_quoted: bool) -> None:
    """Raise on a quoted cell that could equally be several cells between two stray quotes."""
    tabs, delimiter = text.delimiter == "\t", text.delimiter
    single = (row.cells or () for row in rows if row.stop == row.start + 1)
    seen = {(place, cell.strip()) for cells in single for place, cell in enumerate(cells)}

    def is_ambiguous(row: Row, cells: list[str]) -> bool:
        if row.stop == row.start + 1:
            return tabs and len(cells) < width == len(_split_literally(text, row.start))
        multiline = "".join(cell for cell in cells if "\n" in cell)
        if width == 1:
            # With no delimiter to go by, the only sign is a closing quote that may mean inches.
            return multiline[-1:].isdigit() and not properly_quoted
        lines = (line for line in range(row.start, row.stop) if text.lines[line].strip())
        split_lines = [_split_literally(text, line) for line in lines]
        are_full_rows = all(
            len(cells) == width or (tabs and len(cells) > 1) for cells in split_lines
        )
        if not are_full_rows or delimiter not in multiline:
            return False
        # A real multi-line text has spaces after its commas, and splitting it does not produce
        # values, such as labels, that other rows have in the same column.
        prose = not tabs and re.search(re.escape(delimiter) + r"\s", multiline)
        multiline_column = next(place for place, cell in enumerate(cells) if "\n" in cell)
        swallowed = [
            (n, cell)
            for line in split_lines[:-1]
            for n, cell in enumerate(line)
            if n > multiline_column
        ]
        swallowed += [
            (n, cell)
            for line in split_lines[1:]
            for n, cell in enumerate(line)
            if n < multiline_column
        ]
        swallows_label = any(
            (n, c.strip()) in seen and re.search(r"[^\d\s]", c) for n, c in swallowed
        )
        return swallows_label or not (prose or properly_quoted)

    for row in rows:
        if row.cells and is_ambiguous(row, row.cells):
            raise ValueError(
                f"Lines {row.start + 1} to {row.stop} of {text.name} are ambiguous: they hold one "
                "quoted cell, or several cells with stray quotes. Pass `quoted=False` if quotes "
                "are part of the texts, or `quoted=True` if they enclose cells."
            )


def _refuse_too_long(
    text: Text, header: int, names: list[str], rows: list[tuple[int, list[str]]]
) -> None:
    """Raise on a row with an extra cell, even an empty one, unless the other rows have it too."""

    def has_space_after_delimiter(line: int) -> bool:
        return f"{text.delimiter} " in _IN_QUOTES.sub("", text.lines[line]).rstrip()

    header_width, widths = len(trimmed(names)), collections.Counter(len(cells) for _, cells in rows)
    usual = max(sorted(widths), key=widths.__getitem__, default=0)
    if usual > len(names):
        usual = min(widths) if len(rows) > 1 else 0
    for line, cells in rows:
        if len(cells) <= header_width:
            continue
        in_prose = (
            len(cells) > len(names)
            and has_space_after_delimiter(line - 1)
            and not has_space_after_delimiter(header)
        )
        if len(cells) > usual or len(trimmed(cells)) > header_width or in_prose:
            raise ValueError(
                f"Line {line} of {text.name} has {len(cells)} cells, but the header has "
                f"{header_width}. A cell that holds {text.delimiter!r} must be in double quotes."
            )
