import csv

import pytest

from calibrax_fn import data

ROWS = [["Hello, you;\nthere", "NA"], ['She said "café"', "007"], ["None", "1.0"]]


def read(file, **options):
    table = data.read_table(file, "text", "class_name", **options)
    return [list(row) for row in zip(table["text"], table["class_name"])]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for_not_guessed(tmp_path, encoding):
    (tmp_path / "t.csv").write_text("text,class_name\ncafé,\n", encoding)
    with pytest.raises(ValueError, match="pass its `encoding`"):
        read(tmp_path / "t.csv")
    assert read(tmp_path / "t.csv", encoding=encoding, allow_empty=["class_name"]) == [["café", ""]]
