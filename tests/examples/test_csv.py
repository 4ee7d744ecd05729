import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import text
from common.files import Column, name, number, read_csv
from common.labelled import read_labelled
from common.ratings import read_ratings
from common.text import open_text

COLUMNS = Column(["text"]), Column(["label", "category"], name)
CLEAN = 'text,label\n"Où, ça?",café\n"two\nlines, ""quoted""",b\n'
EXPECTED = [["Où, ça?", 'two\nlines, "quoted"'], ["café", "b"]]


def with_delimiter(delimiter):
    return CLEAN.replace('",', f'"{delimiter}').replace("text,", f"text{delimiter}")


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for member in names:
            archive.writestr(member, CLEAN)
    return buffer.getvalue()


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / "in.csv")

    return saved


@pytest.fixture
def read(saved):
    return lambda content, columns=COLUMNS, **options: read_csv(saved(content), *columns, **options)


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
    **{module.__name__: module.compress(CLEAN.encode("utf-16")) for module in (gzip, bz2, lzma)},
    "zip": zipped("README", "a/in.csv"),
    "R's row names": 'text,label\n"1","Où, ça?",café\n"2","two\nlines, ""quoted""",b\n',
    "decomposed label": CLEAN.replace("café", "cafe\u0301"),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, spelling):
    assert read(SPELLINGS[spelling]) == EXPECTED


@pytest.mark.parametrize("start", ["BMI", "MZ", "ID3"])
def test_a_header_may_begin_like_a_binary_file(start, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(f"{start},label\ncafé,1\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="Windows-1252"), open_text(str(path)) as text:
        assert text.read() == f"{start},label\ncafé,1\n"


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(CLEAN.encode("cp1252")) == EXPECTED


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (20_000, 0), (10_000, 10_000)])
def test_a_mix_of_utf_8_and_windows_1252_is_read_as_the_latter_with_a_warning(read, before, after):
    in_utf_8 = "café,a\n".encode()
    content = b"text,label\n" + in_utf_8 * before + "crème,b\n".encode("cp1252") + in_utf_8 * after
    with pytest.warns(UserWarning, match="is not UTF-8, and is read as Windows-1252; see --encoding"):
        assert read(content)[0] == ["cafÃ©"] * before + ["crème"] + ["cafÃ©"] * after


def test_tabs_without_quoting(read):
    assert read('text\tlabel\n"Great" film\ta\n"so so\tb\n') == [['"Great" film', '"so so'], ["a", "b"]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,;\t|"\n\\é'), min_size=1), st.sampled_from(",;\t|"))
def test_reads_what_the_csv_module_writes(tmp_path_factory, texts, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(
        [("text", "label"), *((cell, "x") for cell in texts)]
    )
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(buffer.getvalue().encode())
    assert read_csv(str(path), *COLUMNS)[0] == [cell.strip() for cell in texts]


FAULTS = {
    " is empty": "\n",
    "no rows below the header": "text,label\n",
    "no column named 'label' or 'category'; its header seems to be 'text', 'intent'": "Title\ntext;intent\n",
    "two columns are named 'text'": "text,Text,label\n",
    "line 5: expected 2 cells, found 3; put quotes": CLEAN + "one, two,a\n",
    "line 5: expected 2 cells, found 1": CLEAN + "one\n",
    "line 5: 'label' is empty": CLEAN + "one,\n",
    "line 5: a quotation mark is unmatched": CLEAN + '"one,a\ntwo,b\n',
    "a spreadsheet": zipped("[Content_Types].xml"),
    "unpack the one that you want": zipped("train.csv", "test.csv"),
    "compressed, and damaged": gzip.compress(CLEAN.encode())[:-4],
    "is JSON": '{"text": "a", "label": "b"}\n',
    "a Parquet": b"PAR1\x15\x04",
    "give --no-header": "ham\tsee you\n",
    "not a text file": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_file(read, message):
    with pytest.raises(ValueError, match=f"in.csv.*{message}"):
        read(FAULTS[message])


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("code", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("last", ["é", "£20", "it’s “fine” – …", "plain\x1b[0m"])
def test_one_odd_character_at_the_end_of_a_long_file(read, code, last):
    assert read(("text,label\n" + f"{'plain ' * 50},a\n" * 1000 + f"{last},b").encode(code))[0][-1] == last


def test_another_encoding_is_an_option(read):
    content = "text,label\nпривет,да\n".encode("cp1251")
    assert read(content, encoding="cp1251") == [["привет"], ["да"]]
    with pytest.raises(ValueError, match="needs another --encoding"):
        read(content, encoding="utf-8")


def test_a_compressed_file_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(ValueError, match="limit of 10 bytes"):
        read(gzip.compress(CLEAN.encode()))


def test_stray_quotes_do_not_join_tabbed_rows(read):
    with pytest.warns(UserWarning, match="line 2 would join whole rows"):
        assert read('text\tlabel\n"no\ta\nyes\tb\n12"\tc\n') == [['"no', "yes", '12"'], ["a", "b", "c"]]


@pytest.mark.parametrize("content", ["label,text,,\na,one,,\nb,two,x,\n", "label,text\na,one,x\nb,two,x\n"])
def test_unnamed_columns_are_left_out_with_a_warning(read, content):
    with pytest.warns(UserWarning, match="columns without a name"):
        assert read(content) == [["one", "two"], ["a", "b"]]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("content", "columns", "header"),
    [
        ('a\tsix, by the gate\nb\t"win\n', "21", False),
        ('"a","x","six, by the gate"\n"b","y","""win"\n', "31", False),
        ('a six, by the gate\nb "win\n', "21", False),
        ('v1;v2\na;six, by the gate\nb;"""win"\n', "21", True),
        ('label;v2\na;six, by the gate\nb;"""win"\n', ["2"], True),
        ('__label__a six, by the gate\n\n"win __label__b\n', [], True),
    ],
)
def test_texts_without_the_usual_header(saved, content, columns, header):
    assert read_labelled(saved(content), *columns, header=header) == (
        ["six, by the gate", '"win'],
        ["a", "b"],
    )


def test_a_row_that_is_taken_for_the_header_is_reported(saved):
    with pytest.warns(UserWarning, match="see --no-header"):
        assert read_labelled(saved("a,one\nb,two\na,three\n"), "2", "1")[0] == ["two", "three"]


def test_slips_in_labels_and_texts(saved):
    with pytest.warns(UserWarning, match="differ only in case.*'SPAM' and 'spam'"):
        assert read_labelled(saved("text,label\na,spam\nb,SPAM\n"))[1] == ["spam", "SPAM"]
    with pytest.warns(UserWarning, match="empty texts: 1, such as one with the label 'Report'"):
        read_labelled(saved("Report,\na,one\n"), "2", "1", header=False)
    with pytest.warns(UserWarning, match="more labels than different texts"):
        read_labelled(saved("a,one\na,two\n"), "1", "2", header=False)
    with pytest.raises(ValueError, match="every text is empty"):
        read_labelled(saved("text,label\n,a\n,b\n"))
    with pytest.raises(ValueError, match="line 2 has no __label__"):
        read_labelled(saved("__label__a one\ntwo\n"))
    with pytest.raises(ValueError, match="2 columns, so there is no column 3"):
        read_labelled(saved("a,one two three\n"), "3", "1", header=False)


@pytest.mark.parametrize("delimiter", ["\t", "::", ",", ";", " "])
def test_ratings_without_a_header(saved, delimiter):
    ratings = read_ratings(
        saved("7|031|4.5|900\n8|31|2|901\n".replace("|", delimiter)), *[None] * 3, header=False
    )
    assert [column.tolist() for column in ratings] == [[7, 8], ["031", "31"], [4.5, 2]]


def test_a_few_rows_without_a_rating_are_left_out(saved):
    gaps = "user,item,rating\n1,1,\n2,2,NA\n3,3\n"
    with pytest.warns(UserWarning, match="3 of 7 rows have no value for 'rating', as in line 2"):
        assert read_ratings(saved(gaps + "4,4,5\n" * 4), None, None, None).users.tolist() == [4] * 4
    with pytest.raises(ValueError, match="3 of 4 rows"):
        read_ratings(saved(gaps + "4,4,5\n"), None, None, None)


def test_ids_with_thousands_separators_are_reported(saved):
    with pytest.warns(UserWarning, match="ids such as '1.205'"):
        assert read_ratings(saved("user;item;rating\n1.205;1;5\n"), None, None, None).users.tolist() == [
            "1.205"
        ]


def test_numbers(read):
    columns = [Column(["rating"], number), Column(["user_id"])]
    assert read("User ID;Rating\na;3,5\nb;-1e1\nc;0,125\n", columns)[0] == [3.5, -10, 0.125]
    for cell, message in (("1,234", "decimals or thousands"), ("nan", "not a number"), ("", "not a number")):
        with pytest.raises(ValueError, match=f"line 2: 'rating' is '{cell}'.* {message}"):
            read(f"userid;rating\na;{cell}\n", columns)


def test_a_whole_number_is_one_label_with_or_without_a_point(read):
    assert read("text,label\na,7\nb,7.0\nc,07\nd,v7.0\n")[1] == ["7", "7", "07", "v7.0"]
