import csv
import datetime
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysod.cohort import tables, workbooks
from raysod.cohort.columns import count_known
from raysod.cohort.tables import parse_number, read_table, write_csv
from raysod.errors import InputError


def read(tmp_path, text, *args, **kwargs):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, *args, **kwargs)


def workbook(tmp_path, rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(tmp_path / "table.xlsx")
    return read_table(tmp_path / "table.xlsx", count_known)


def cells(table):
    return [row.cells for row in table.rows]


@pytest.mark.parametrize(
    "line", ["1,2.5,-3.5", "1;2,5;-3,5", "1\t2,5\t-3,5", "1  2.5 -3.5", "1, 2.5, -35e-1,"]
)
@pytest.mark.parametrize("title", ["", "Results\n\n"])
def test_numbers_without_a_header_keep_their_first_row(tmp_path, line, title):
    table = read(tmp_path, title + f"{line}\n" * 3)
    assert table.header is None
    assert [list(map(parse_number, row)) for row in cells(table)] == [[1, 2.5, -3.5]] * 3


def test_a_first_row_of_words_is_a_header_but_one_with_two_names_is_data(tmp_path):
    assert read(tmp_path, "a,b,c\n1,2,3\n").header.cells == ["a", "b", "c"]
    assert read(tmp_path, "M-1,M-1_a,1,2,3.\nM-1,M-1_b,4,5,6.\n").header is None


def test_rows_are_numbered_as_an_editor_shows_them(tmp_path):
    table = read(tmp_path, 'Title\n\nslide,label\n\na,"x\ny"\n,\nb\nslide,label\n', count_known)
    assert table.header.number == 3
    assert table.rows == [(5, ["a", "x\ny"]), (8, ["b", ""])]


def test_one_column_is_not_cut_at_a_comma_in_a_name(tmp_path):
    assert cells(read(tmp_path, "slide\nDoe, J.svs\n", count_known)) == [["Doe, J.svs"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n\r\n", "is empty"),
        (b'slide,label\na,"x\nb,y\n', "row 2.*quotation mark"),
        (b"\xd0\xcf\x11\xe0 and so on", "old or encrypted Excel"),
        (b"PK\x03\x04 and so on", "Excel workbook"),
        (b"\x81\x8d\x90\x9d" * 9, "is not text"),
    ],
)
def test_unreadable_tables_name_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data, count_known)


def test_limits(tmp_path, monkeypatch):
    assert len(read(tmp_path, "1,2\n" * 5, max_rows=5).rows) == 5
    with pytest.raises(InputError, match="limit of 5 rows"):
        read(tmp_path, "1,2\n" * 500, max_rows=5)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_table(tmp_path / "big.xlsx")
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read(tmp_path, "1,2\n" * 5)


@pytest.mark.parametrize("text", ["", "nan", "inf", "1_000", "1,234.5", "0x1f", "1 2"])
def test_only_plain_numbers_are_numbers(text):
    assert parse_number(text) is None


def test_workbook_cells_read_as_they_are_shown(tmp_path):
    def change(book):
        book.active["A2"].number_format = "000"
        book.active.merge_cells("B2:B3")
        book.active["A900000"].number_format = "0.0"

    rows = [["slide", "label"], [7, 1.0], [datetime.date(2020, 3, 1)], [0.25, True, None, "note"]]
    assert [row[:2] for row in cells(workbook(tmp_path, rows, change))] == [
        ["007", "1"],
        ["2020-03-01", "1"],
        ["0.25", "TRUE"],
    ]


def test_the_sheet_with_the_table_is_found_and_two_are_an_error(tmp_path):
    rows = [["slide", "label"], ["a", "x"]]

    def add(book, rows, state="visible"):
        sheet = book.create_sheet("other", 0)
        sheet.sheet_state = state
        book.active = 1
        for row in rows:
            sheet.append(row)

    for other in [([["Notes"], ["by Ann"]],), ([rows[0], ["b", "y"]], "hidden")]:
        assert cells(workbook(tmp_path, rows, lambda b, o=other: add(b, *o))) == rows[1:]
    with pytest.raises(InputError, match="sheets 'other', 'Sheet'"):
        workbook(tmp_path, rows, lambda book: add(book, rows))


def test_a_formula_without_its_result_is_not_an_empty_cell(tmp_path):
    with pytest.raises(InputError, match=r"B2.*no saved result"):
        workbook(tmp_path, [["slide", "label"], ["a", "=1+1"]])


def test_written_formulas_stay_text_and_all_else_is_untouched(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1"]
    plain = ["007", "a-b", "-1", "+", "Zoë, J", -0.5, 1e-9]
    write_csv(tmp_path / "out.csv", ["=id"], [[cell] for cell in risky + plain])
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == [f"'{cell}" for cell in ["=id", *risky]] + list(map(str, plain))


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_csv(tmp_path / "out.csv", ["a"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "out.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a\n1\n"]


@given(
    st.lists(
        st.lists(st.text("ab1=-+@,;|\t\n", min_size=1).map("{}z".format), min_size=2, max_size=2)
    )
)
def test_what_is_written_reads_back(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    rows = [[cell.strip() for cell in row] for row in rows]
    write_csv(path, ["slide", "label"], rows)
    assert cells(read_table(path, count_known)) == rows


def test_a_few_chinese_words_in_utf_8_are_not_taken_for_windows_1252(tmp_path):
    label = "毒泵境瘪毒泵"
    rows = [f"synthetic_normal_0{n},slides/synthetic_normal_0{n}.tif,{label}" for n in range(6)]
    (tmp_path / "t.csv").write_text("\n".join(["slide_id,slide,label", *rows]), encoding="utf-8")
    assert read_table(tmp_path / "t.csv").rows[0].cells[2] == label
