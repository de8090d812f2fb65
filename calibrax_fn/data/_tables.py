"""Reading named columns of text from a table, whatever its format."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Shaped

from calibrax_fn._contract.paths import local_path
from calibrax_fn._contract.typechecking import typechecked
from calibrax_fn._evaluation.identities import canonical_name
from calibrax_fn.data import _delimited as delimited
from calibrax_fn.data import _table_files as table_files


@runtime_checkable
class Frame(Protocol):
    """A data frame of pandas or Polars, or an Arrow table."""

    @property
    def columns(self) -> Any: ...

    def __getitem__(self, name: Any, /) -> Any: ...


FilePath: TypeAlias = str | os.PathLike
Texts: TypeAlias = Shaped[np.ndarray, "rows"]
# The number of each line or row, with its cells in the columns that were asked for.
_Rows: TypeAlias = Iterable[tuple[int, Sequence[Any]]]

_DELIMITERS = ",;\t|"
_LINES_TO_HEADER = 100


@typechecked
def read_table(
    file: FilePath | Frame,
    *columns: str,
    allow_empty: Sequence[str] = (),
    encoding: str | None = None,
    quoted: bool | None = None,
    sheet: str | None = None,
) -> dict[str, Texts]:
    """Read the named columns of a table as arrays of Python strings.

    The header is the first row that contains all the column names, in any letter case. Rows above
    it, empty rows and spaces around a cell are ignored. Cells are never parsed: `NA` and `007` stay
    as they are, and the number 7 becomes `"7"`.

    Args:
        file: A data frame, or a file whose suffix gives its format: a workbook, Parquet, JSON
            Lines, or else text delimited by commas, semicolons, tabs or bars. Text may be
            compressed.
        columns: The names of the columns to read.
        allow_empty: The columns that may have empty cells. In any other, an empty cell is an error.
        encoding: Required for text that is not UTF-8 and has no byte-order mark.
        quoted: Whether double quotes enclose cells, as in standard CSV, or are part of the text. By
            default this is inferred, and an ambiguous file raises an error.
        sheet: The sheet of a workbook to read, if more than one has the columns.

    Returns:
        A dict from each name in `columns` to its array.

    >>> _ = Path("queries.csv").write_text("Text;Intent\\nWhere is my card?;007\\n")
    >>> data.read_table("queries.csv", "text", "intent")["intent"].tolist()
    ['007']
    """
    if not columns:
        raise TypeError('Name the columns to read, as in `read_table(file, "text", "label")`.')
    allow_empty = [allow_empty] if isinstance(allow_empty, str) else allow_empty
    columns, source, unit = tuple(dict.fromkeys(columns)), source_name(file), "Row"
    if isinstance(file, Frame):
        rows = _frame_rows(file, columns)
    elif (suffix := table_files.format_suffix(path := local_path(file))) in table_files.WORKBOOKS:
        rows = _workbook_rows(path, columns, sheet)
    elif suffix in table_files.PARQUET:
        rows = _parquet_rows(path, columns)
    elif suffix in table_files.JSON:
        rows = _json_rows(path, columns, encoding)
    else:
        rows, unit = _text_rows(path, columns, encoding, quoted), "Line"
    table: dict[str, list[str]] = {name: [] for name in columns}
    for number, cells in rows:
        for name, cell in zip(columns, cells, strict=True):
            text = table_files.as_text(cell).replace("\N{NO-BREAK SPACE}", " ").strip()
            if not text and name not in allow_empty:
                found = dict(zip(columns, cells, strict=True))
                raise ValueError(f"{unit} {number} of {source} has no {name!r}: {found!r:.120}")
            table[name].append(text)
    if not table[columns[0]]:
        raise ValueError(f"{source} has no rows below its header.")
    return {name: np.array(cells, object) for name, cells in table.items()}


def source_name(file: FilePath | Frame) -> str:
    """The table's name in error messages."""
    return "the data frame" if isinstance(file, Frame) else str(file)


def frame_header(frame: Any) -> list[Any]:
    """The names of the columns. Arrow's `columns` are their contents."""
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def _has_all_columns(cells: Sequence[str], columns: Sequence[str]) -> bool:
    return set(map(canonical_name, columns)).issubset(map(canonical_name, cells))


def _likeliest_header(headers: Iterable[Sequence[str]], columns: Sequence[str]) -> Sequence[str]:
    """The row that most resembles the wanted header, to show in an error."""
    wanted = set(map(canonical_name, columns))
    return max(
        map(delimited.trimmed, headers),
        key=lambda cells: (len(wanted.intersection(map(canonical_name, cells))), len(cells) > 1),
        default=[],
    )


def _column_indices(source: object, header: Sequence[Any], columns: Sequence[str]) -> list[int]:
    """Where each column is in the header."""
    names = [canonical_name(str(name)) for name in header]
    if missing := [name for name in columns if canonical_name(name) not in names]:
        raise ValueError(
            f"There is no column {' or '.join(map(repr, missing))} in {source}. What is most like "
            f"a header has {list(header)!r:.300}."
        )
    if twice := [name for name in columns if names.count(canonical_name(name)) > 1]:
        raise ValueError(f"There is more than one column named {twice[0]!r} in {source}.")
    return [names.index(canonical_name(name)) for name in columns]


def _select_cells(
    header: list[str], indices: list[int], rows: Iterable[tuple[int, list[str]]]
) -> _Rows:
    """The cells at `indices`, skipping the repeated headers of concatenated tables."""
    names = list(map(canonical_name, delimited.trimmed(header)))
    for number, row in rows:
        cells = delimited.trimmed(row)
        if cells and not (
            canonical_name(cells[0]) == names[0] and list(map(canonical_name, cells)) == names
        ):
            yield number, [cells[index] if index < len(cells) else "" for index in indices]


def _text_rows(
    file: Path, columns: Sequence[str], encoding: str | None, quoted: bool | None
) -> _Rows:
    lines = table_files.read_lines(file, encoding)
    # A header of one column fits every delimiter, so the one that the suffix names comes first.
    delimiters = "\t" * (table_files.format_suffix(file) == ".tsv") + _DELIMITERS

    def guesses() -> Iterator[tuple[int, str, list[str]]]:
        for (start, line), candidate in itertools.product(
            enumerate(lines[:_LINES_TO_HEADER]), delimiters
        ):
            yield start, candidate, delimited.header_cells(line, candidate)

    with delimited.any_cell_size():
        found = next((guess for guess in guesses() if _has_all_columns(guess[2], columns)), None)
        start, delimiter, header = found or (
            0,
            ",",
            _likeliest_header((g[2] for g in guesses()), columns),
        )
        indices = _column_indices(file, header, columns)
        rows = delimited.rows_below(delimited.Text(str(file), lines, delimiter), start, quoted)
    return _select_cells(list(header), indices, rows)


def _workbook_rows(file: Path, columns: Sequence[str], sheet: str | None) -> _Rows:
    sheets = table_files.read_sheets(file)
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{file} has no sheet {sheet!r}, only {list(sheets)}.")
    tops = {name: rows[:_LINES_TO_HEADER] for name, rows in sheets.items() if sheet in (None, name)}
    starts = {
        name: found[0]
        for name, rows in tops.items()
        if (found := [n for n, cells in enumerate(rows) if _has_all_columns(cells, columns)])
    }
    if len(starts) > 1:
        raise ValueError(f"The sheets {list(starts)} of {file} have these columns: pass `sheet`.")
    if not starts:
        _column_indices(file, _likeliest_header(itertools.chain(*tops.values()), columns), columns)
    ((name, start),) = starts.items()
    header, *rows = sheets[name][start:]
    return _select_cells(header, _column_indices(file, header, columns), enumerate(rows, start + 2))


def _json_rows(file: Path, columns: Sequence[str], encoding: str | None) -> _Rows:
    records = table_files.read_records(file, encoding)
    header = list(dict.fromkeys(itertools.chain.from_iterable(records.values())))
    keys = [header[index] for index in _column_indices(file, header, columns)]
    return ((number, list(map(record.get, keys))) for number, record in records.items())


def _parquet_rows(file: Path, columns: Sequence[str]) -> _Rows:
    header = table_files.parquet_header(file)
    keys = [header[index] for index in _column_indices(file, header, columns)]
    return _frame_rows(table_files.read_parquet(file, list(dict.fromkeys(keys))), columns)


def _frame_rows(frame: Any, columns: Sequence[str]) -> _Rows:
    header = frame_header(frame)
    chosen = [
        frame[header[index]] for index in _column_indices(source_name(frame), header, columns)
    ]
    # As lists, in the order of the rows. NumPy would round long integers in a column with gaps.
    cells = (part.to_pylist() if hasattr(part, "to_pylist") else part.to_list() for part in chosen)
    return enumerate(zip(*cells, strict=True), 1)
