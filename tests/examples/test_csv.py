import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.files import Column, name, number, read_csv

COLUMNS = Column(["text"]), Column(["label", "category"], name)
CLEAN = 'text,label\n"Où, ça?",café\n"two\nlines, ""quoted""",b\n'
EXPECTED = [["Où, ça?", 'two\nlines, "quoted"'], ["café", "b"]]


def with_delimiter(delimiter):
    return CLEAN.replace('",', f'"{delimiter}').replace("text,", f"text{delimiter}")


@pytest.fixture
def read(tmp_path):
    def read(content, columns=COLUMNS):
        (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_csv(str(tmp_path / "in.csv"), *columns)

    return read


SPELLINGS = {
    "clean": CLEAN,
    **{code: CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    **{f"delimiter {delimiter!r}": with_delimiter(delimiter) for delimiter in ";\t|"},
    "excel's hint": "sep=;\n" + with_delimiter(";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "ctrl-z": CLEAN + "\x1a",
    "blank rows": "\n\n" + CLEAN.replace("café\n", "café\n\n , \n,,,\n"),
    "header case": CLEAN.replace("text,label", ' TEXT , "Category"'),
    "title": "Tickets, by label\nMarch;2024\n\n" + CLEAN,
    "joined files": CLEAN.replace("café\n", "café\n\ufefftext,label\n"),
    "trailing delimiters": CLEAN.replace("label\n", "label,\n").replace("café", "café,,"),
    "other columns": 'id,label,category,text\n1,café,x,"Où, ça?"\n2, b ,x,"two\nlines, ""quoted"""\n',
    "decomposed label": CLEAN.replace("café", "cafe\u0301"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, spelling):
    assert read(SPELLINGS[spelling]) == EXPECTED


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(CLEAN.encode("cp1252")) == EXPECTED


def test_tabs_without_quoting(read):
    assert read('text\tlabel\n"Great" film\ta\n"so so\tb\n') == [['"Great" film', '"so so'], ["a", "b"]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,;\t|"\n\\é'), min_size=1), st.sampled_from(",;\t|"))
def test_reads_what_the_csv_module_writes(tmp_path_factory, texts, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(
        [("text", "label"), *((text, "x") for text in texts)]
    )
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert read_csv(str(path), *COLUMNS)[0] == [text.strip() for text in texts]


FAULTS = {
    " is empty": "\n",
    "no rows below the header": "text,label\n",
    "no column named 'label' or 'category'; its header seems to be 'text', 'intent'": "Title\ntext;intent\n",
    "two columns are named 'text'": "text,Text,label\n",
    "line 5: expected 2 cells, found 3; put quotes": CLEAN + "one, two,a\n",
    "line 5: expected 2 cells, found 1": CLEAN + "one\n",
    "line 5: 'label' is empty": CLEAN + "one,\n",
    "line 5: a quotation mark is unmatched": CLEAN + '"one,a\ntwo,b\n',
    "a spreadsheet": b"PK\x03\x04\x14\0",
    "compressed": gzip.compress(CLEAN.encode()),
    "not a text file": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_file(read, message):
    with pytest.raises(ValueError, match=f"in.csv.*{message}"):
        read(FAULTS[message])


def test_numbers(read):
    columns = [Column(["rating"], number), Column(["user_id"])]
    assert read("User ID;Rating\na;3,5\nb;-1e1\nc;0,125\n", columns)[0] == [3.5, -10, 0.125]
    for cell, message in (("1,234", "decimals or thousands"), ("nan", "not a number"), ("", "not a number")):
        with pytest.raises(ValueError, match=f"line 2: 'rating' is '{cell}'.* {message}"):
            read(f"userid;rating\na;{cell}\n", columns)


def test_a_whole_number_is_one_label_with_or_without_a_point(read):
    assert read("text,label\na,7\nb,7.0\nc,07\nd,v7.0\n")[1] == ["7", "7", "07", "v7.0"]
