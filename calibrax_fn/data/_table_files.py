"""Reading the raw content of table files, with the library for each format."""

import bz2
import contextlib
import datetime
import decimal
import gzip
import io
import json
import lzma
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from calibrax_fn._contract.extras import needs_extra

WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
PARQUET = {".parquet", ".pq"}
JSON = {".jsonl", ".ndjson", ".json"}


def _unzipped(content: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = (entry.filename for entry in archive.infolist() if not entry.is_dir())
        names = [name for name in files if not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, not one, so unpack it first")
        return archive.read(names[0])


_UNPACK: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zip": _unzipped,
}


def format_suffix(file: Path) -> str:
    """The suffix that names the format: `.csv` for `a.CSV.gz`."""
    return (Path(file.stem) if file.suffix.lower() in _UNPACK else file).suffix.lower()


@contextlib.contextmanager
def _errors_name_file(file: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, ModuleNotFoundError):
        raise
    except Exception as error:  # Each library has its own ways to fail.
        raise ValueError(f"{file} cannot be read as a {file.suffix} file: {error}") from error


def _content(file: Path) -> bytes:
    with _errors_name_file(file):
        return _UNPACK.get(file.suffix.lower(), bytes)(file.read_bytes())


def read_lines(file: Path, encoding: str | None) -> list[str]:
    """The lines of a text file: in `encoding`, or that of its byte-order mark, or UTF-8."""
    with needs_extra("data"):
        import webencodings
    content = _content(file)
    try:
        text = (
            content.decode(encoding)
            if encoding
            else webencodings.decode(content, "utf-8", "strict")[0]
        )
        if "\0" in text[:4]:
            raise UnicodeError("it starts with a null character")
    except UnicodeError as error:
        raise ValueError(
            f"{file} is not text in the encoding {encoding or 'UTF-8'} ({error}). Save it as CSV "
            'UTF-8, or pass its `encoding`, such as "cp1252" or "utf-16-le". A workbook or a '
            "Parquet file needs its usual suffix."
        ) from error
    # Concatenated files repeat their byte-order mark.
    return [line.removeprefix("\N{BYTE ORDER MARK}") for line in io.StringIO(text, None)]


def read_records(file: Path, encoding: str | None) -> dict[int, dict[str, Any]]:
    """The objects of a JSON Lines file or a JSON array, keyed by line or row number."""
    lines = read_lines(file, encoding)
    if next((line for line in lines if line.strip()), "").lstrip().startswith("["):
        with _errors_name_file(file):
            records = dict(enumerate(json.loads("".join(lines)), 1))
    else:
        records = {n: _parsed(file, n, line) for n, line in enumerate(lines, 1) if line.strip()}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise ValueError(f"Row {number} of {file} must be a JSON object: {record!r:.80}")
    return records


def _parsed(file: Path, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Line {number} of {file} is not a whole JSON object ({error.msg}): {line!r:.80}"
        ) from error


def read_sheets(file: Path) -> dict[str, list[list[str]]]:
    """The rows of each sheet. A cell that is merged over several rows is in each of them."""
    with needs_extra("data"):
        from python_calamine import CalamineWorkbook
    content, sheets = _content(file), {}
    merged = format_suffix(file) != ".ods"
    with _errors_name_file(file):
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=merged)
            rows = [list(map(as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
            for (top, left), (bottom, _) in (sheet.merged_cell_ranges or ()) if merged else ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            sheets[name] = rows
    return sheets


def parquet_header(file: Path) -> list[str]:
    """The names of the columns."""
    with _errors_name_file(file):
        return _parquet(file).schema.names


def read_parquet(file: Path, names: list[str]) -> Any:
    """Read only these columns into an Arrow table, since the others may hold whole photos."""
    with _errors_name_file(file):
        return _parquet(file).read(names)


def _parquet(file: Path) -> Any:
    with needs_extra("parquet"):
        from pyarrow import parquet
    return parquet.ParquetDataset(file.resolve(strict=True))


def as_text(cell: Any) -> str:
    """A cell as text. Whole floats lose their `.0`, as workbooks and nullable columns add it."""
    if isinstance(cell, str):
        return cell
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(cell, float | np.floating | decimal.Decimal):
        whole = math.isfinite(cell) and cell == int(cell)
        return "" if math.isnan(cell) else str(int(cell) if whole else cell)
    if isinstance(cell, list | tuple | np.ndarray):
        return f"[{', '.join(map(as_text, cell))}]"
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return cell.decode() if isinstance(cell, bytes) else str(cell)
