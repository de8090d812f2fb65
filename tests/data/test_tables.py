import csv
import datetime
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from calibrax_fn import data

ROWS = [["Hello, you;\nthere", "NA"], ['She said "café"', "007"], ["None", "1.0"]]


def read(file, **options):
    table = data.read_table(file, "text", "class_name", **options)
    return [list(row) for row in zip(table["text"], table["class_name"])]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "rows",
    [
        [["text", "class_name"], *ROWS],
        [[" TEXT ", "Class Name", ""], *([*row, ""] for row in ROWS)],
        [['"Queries, by text'], [], ["text", "class_name"], *ROWS],
        [["text", "class_name"], [], ROWS[0], ["", ""], ["text", "class_name"], *ROWS[1:], []],
        [["", "class_name", "text"], *([i, *row[::-1]] for i, row in enumerate(ROWS))],
    ],
    ids=["clean", "header", "title", "gaps", "index"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, rows, delimiter, encoding):
    with open(tmp_path / "t.csv", "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert read(tmp_path / "t.csv") == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column 'text' or 'class_name'"),
        ("Title\ntext;intent\na;b\n", r"no column 'class_name'.*\['text', 'intent'\]"),
        ("text,class_name\n", "no rows"),
        ("text,Text,class_name\na,b,c\n", "more than one column named 'text'"),
        ('text,class_name\n"a\nb",c\nyes, please,d\n', "Line 4 .* 3 cells"),
        ("text,class_name\na,b\n\nc,\n", "Line 4 .* no 'class_name'"),
        ('text,class_name\na,b\nc,"d\ne,f\n', "line 3 .* quote"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "t.csv")


def test_a_no_break_space_is_a_space(tmp_path):
    (tmp_path / "t.csv").write_text("text,class_name\nHi,Big\xa0Tom\n", "utf-8")
    assert read(tmp_path / "t.csv") == [["Hi", "Big Tom"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_another_encoding_is_asked_for_not_guessed(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("text,class_name\ncafé,\n", encoding)
    with pytest.raises(ValueError, match="pass its `encoding`"):
        read(tmp_path / "t.csv")
    assert read(tmp_path / "t.csv", encoding=encoding, allow_empty=["class_name"]) == [["café", ""]]


@pytest.mark.parametrize(
    ("delimiter", "rows"),
    [
        ("\t", [['"Hello" she said', "a"], ['"Yes" or "no"', "b"], ['"Quoted"', "c"]]),
        ("\t", [['"Never closed', "a"], ["Fine", "b"]]),
        ("\t", [['"Opened', "a"], ['A screen of 15"', "b"], ['"Hello" she said', "c"]]),
        (",", [['"Hello" she said', "a"], ['A screen of 15"', "b"]]),
    ],
)
def test_quotes_that_cannot_enclose_cells_are_text(tmp_path, delimiter, rows):
    (tmp_path / "t").write_text("\n".join(map(delimiter.join, [["text", "class_name"], *rows])))
    assert read(tmp_path / "t") == rows
    with pytest.raises(ValueError, match="must be doubled"):
        read(tmp_path / "t", quoted=True)


def test_a_stray_quote_leaves_the_quoted_cells_around_it(tmp_path):
    (tmp_path / "t").write_text('text,class_name\n"Yes, no",a\n"Hi" she said,b\n"c\nd",e\n')
    assert read(tmp_path / "t") == [["Yes, no", "a"], ['"Hi" she said', "b"], ["c\nd", "e"]]


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("between", [[], [["Fine", "b"]]])
@pytest.mark.parametrize("step", [1, -1], ids=["text first", "text last"])
def test_rows_between_two_stray_quotes_never_merge(tmp_path, delimiter, between, step):
    rows = [['"Opened', "a"], *between, ['A screen of 15"', "c"]]
    lines = (delimiter.join(row[::step]) for row in [["text", "class_name"], *rows])
    (tmp_path / "t").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"Lines 2 to {len(rows) + 1} .* `quoted=False`"):
        read(tmp_path / "t")
    assert read(tmp_path / "t", quoted=False) == rows
    assert len(read(tmp_path / "t", quoted=True)) == 1


def test_among_quoted_cells_only_a_swallowed_label_raises_doubt(tmp_path):
    start = 'text,class_name\n"Yes, no",lost\n'
    (tmp_path / "t").write_text(start + '"Hello,world\nagain",found\n')
    assert read(tmp_path / "t")[1] == ["Hello,world\nagain", "found"]
    (tmp_path / "t").write_text(start + '"Hello,lost\nA screen of 15",found\n')
    with pytest.raises(ValueError, match="Lines 3 to 4"):
        read(tmp_path / "t")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("text,class_name,note\nHello, I lost it,lost,\n", 2),
        ("text,class_name,note\nHi,greet,\nHello,I lost it,lost,\n", 3),
        ("text,class_name,note\nHi, you,greet,\nHello, I lost it,lost,\n", 2),
        ("text,class_name,note,\nHi,greet,\nHello,I lost it,lost,\n", 3),
        ("text,class_name,note\nHi,greet,,\nHello,I lost it,lost,,\n", 3),
        ("text,class_name\nHi,greet\nHello, I lost it,\n", 3),
    ],
)
def test_an_empty_last_cell_does_not_hide_a_cell_too_many(tmp_path, text, line):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=f"Line {line} .* must be in double quotes"):
        read(tmp_path / "t.csv")


def test_every_row_may_end_in_a_delimiter(tmp_path):
    (tmp_path / "t.csv").write_text('text,class_name\n"Hi, you",a,\nBye,b,\n')
    assert read(tmp_path / "t.csv") == [["Hi, you", "a"], ["Bye", "b"]]


def test_a_huge_cell_is_read_and_the_limit_of_csv_stays(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "t.csv").write_text(f"text,class_name\n{'a' * (limit + 9)},b\n")
    assert read(tmp_path / "t.csv") == [["a" * (limit + 9), "b"]]
    assert csv.field_size_limit() == limit


WRITERS = {
    **dict.fromkeys(["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip"], pd.DataFrame.to_csv),
    "t.xlsx": pd.DataFrame.to_excel,
    "t[1].parquet": pd.DataFrame.to_parquet,
    "t.jsonl.gz": lambda frame, file: frame.to_json(file, orient="records", lines=True),
    "t.json": lambda frame, file: frame.to_json(file, orient="records", indent=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_text_or_names_its_fault(tmp_path, name):
    file = tmp_path / name
    WRITERS[name](pd.DataFrame(ROWS, columns=["Text", "Class Name"]), file)
    assert read(file) == ROWS
    with pytest.raises(ValueError, match=r"no column 'intent'.*'Class Name'"):
        data.read_table(file, "text", "intent")
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"cannot be read as a {file.suffix} file"):
        read(file)
    with pytest.raises(FileNotFoundError):
        read(tmp_path / "absent" / name)


@pytest.mark.parametrize("name", ["t.xlsx", "t[1].parquet", "t.jsonl.gz"])
def test_a_whole_number_has_no_decimals(tmp_path, name):
    frame = pd.DataFrame({"text": list("abc"), "class_name": [7, None, 0.5]})
    WRITERS[name](frame, tmp_path / name)
    assert read(tmp_path / name, allow_empty=["class_name"]) == [
        ["a", "7"],
        ["b", ""],
        ["c", "0.5"],
    ]
    with pytest.raises(ValueError, match=r"Row [23] of .* has no 'class_name'"):
        read(tmp_path / name)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas])
def test_a_data_frame_is_read_by_position_and_exactly(convert):
    ids = pd.array([2**60 + 1, None, 7], "Int64")
    frame = convert(pd.DataFrame({"text": list("abc"), "class_name": ids}).iloc[::-1])
    expected = [["c", "7"], ["b", ""], ["a", str(2**60 + 1)]]
    assert read(frame, allow_empty=["class_name"]) == expected


def test_a_workbook_with_notes_a_title_and_merged_cells(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet, day = book.create_sheet("May"), datetime.datetime(2024, 5, 1)
    for row in [[], [None, "Title"], [None, "text", "class_name"], [None, day, "ant"], [None, 7]]:
        sheet.append(row)
    sheet.merge_cells("C4:C5")
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == [["2024-05-01", "ant"], ["7", "ant"]]
    book.copy_worksheet(sheet)["B5"] = 8
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match=r"\['May', 'May Copy'\].*pass `sheet`"):
        read(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx", sheet="May Copy")[1] == ["8", "ant"]


@pytest.mark.parametrize(
    "text", ['text\tother\tclass_name\n"Opened\tOf 15"\ta\n', 'text\n"Opened\nOf 15"\n']
)
def test_stray_quotes_within_one_row_or_one_column(tmp_path, text):
    (tmp_path / "t.tsv").write_text(text)
    with pytest.raises(ValueError, match="ambiguous"):
        data.read_table(tmp_path / "t.tsv", "text")
    assert data.read_table(tmp_path / "t.tsv", "text", quoted=False)["text"][0] == '"Opened'


def test_a_zipped_folder_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "w") as archive:
        archive.mkdir("t")
        archive.writestr("t/t.csv", "label,sublabel\n,a\n")
    assert data.read_table("~/t.csv.zip", "sublabel")["sublabel"].tolist() == ["a"]
    with pytest.raises(ValueError, match="has no 'label'"):
        data.read_table("~/t.csv.zip", "label", "sublabel", allow_empty="sublabel")
