import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import storage
from common import text
from common.ratings import read_ratings
from common.triples import read_triples

CLEAN = 'text,label\n"Où, ça?",café\n"two\nlines, ""quoted""",b\n'
EXPECTED = [["Où, ça?", 'two\nlines, "quoted"'], ["café", "b"]]


def read_labelled(path, *columns, **options):
    rows = storage.read_labelled(path, *columns, max_unpacked=text.MAX_UNPACKED_BYTES, **options)
    return tuple(map(list, zip(*rows, strict=True)))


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
    return lambda content, *columns, **options: list(read_labelled(saved(content), *columns, **options))


SPELLINGS = {
    "clean": CLEAN,
    **{code: CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-32")},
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


@pytest.mark.parametrize(
    ("code", "word"), [("cp1252", "crème"), ("cp1251", "привет"), ("gb18030", "很好吃"), ("utf-16-le", "é")]
)
def test_another_encoding_is_refused_until_it_is_named(read, code, word):
    content = ("text,label\n" + "plain,a\n" * 2000 + f"{word},b").encode(code)
    with pytest.raises(ValueError, match="in.csv: .*`encoding`"):
        read(content)
    assert read(content, encoding=code)[0][-1] == word


def test_one_stray_byte_is_refused(read):
    with pytest.raises(ValueError, match="0xe8 after 'cr' is not utf-8"):
        read("text,label\ncafé,a\n".encode() + "crème,b\n".encode("cp1252"))


def test_tabs_without_quoting(read):
    assert read('text\tlabel\n"Great" film\ta\n"so so\tb\n') == [['"Great" film', '"so so'], ["a", "b"]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,;\t|"\n\\é'), min_size=1), st.sampled_from(",;\t|"))
def test_reads_what_the_csv_module_writes(texts, delimiter):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(
        [("text", "label"), *((cell, "x") for cell in texts)]
    )
    rows = storage.CsvReader(io.StringIO(buffer.getvalue()), names=[["text"], ["label"]], quote='"')
    assert [row[0] for row in rows] == texts


FAULTS = {
    " is empty": "\n",
    "no rows below the header": "text,label\n",
    "no row names the columns 'text' and 'label' or 'category'; .* 'text', 'intent'": "text;intent\n",
    "more than one column is named 'text'": "text,text,label\n",
    "line 5 .*expected 2 cells .*found 3; put quotes": CLEAN + "one, two,a\n",
    "line 5 .*expected 2 cells .*found 1": CLEAN + "one\n",
    "line 5: a label is empty": CLEAN + "one,\n",
    "line 5 .*a quotation mark is unmatched": CLEAN + '"one,a\ntwo,b\n',
    "a spreadsheet": zipped("[Content_Types].xml"),
    "holds 'train.csv', 'test.csv'": zipped("train.csv", "test.csv"),
    "damaged or cut short": gzip.compress(CLEAN.encode())[:-4],
    "is JSON": '{"text": "a", "label": "b"}\n',
    "a Parquet": b"PAR1\x15\x04",
    "give `header`": "ham\tsee you\n",
    "binary data": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_file(read, message):
    with pytest.raises(ValueError, match=f"in.csv.*{message}"):
        read(FAULTS[message])


def test_a_compressed_file_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(ValueError, match="limit of 10 bytes"):
        read(gzip.compress(CLEAN.encode()))


def test_stray_quotes_do_not_join_tabbed_rows(read):
    content = 'text\tlabel\n"no\ta\nyes\tb\n12"\tc\n'
    with pytest.raises(ValueError, match="line 2 .*each is a whole row; give `quote`"):
        read(content)
    assert read(content, quote="") == [['"no', "yes", '12"'], ["a", "b", "c"]]


def test_another_quotation_mark_is_an_option(read):
    content = "Sport;Spät.\nWeb;'Er sagte; \"Nein\".'\nSport;'Ein \"Tor\".'\n"
    with pytest.raises(ValueError, match="line 2 .*`quote`"):
        read(content, "2", "1", header=False)
    assert read(content, "2", "1", header=False, quote="'")[0] == ["Spät.", 'Er sagte; "Nein".', 'Ein "Tor".']


def test_columns_without_a_name_are_left_out(read):
    assert read("label,text,,\na,one,,\nb,two,x,\n") == [["one", "two"], ["a", "b"]]


def test_a_label_of_fasttext_ends_at_a_blank(read):
    assert read("__label__paris,france old\n__label__a,b __label__c big\n")[1] == [
        "paris,france",
        ("a,b", "c"),
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("content", "columns", "header"),
    [
        ('a\tsix, by the gate\nb\t"win\n', "21", False),
        ('"a","x","six, by the gate"\n"b","y","""win"\n', "31", False),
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


def test_numbered_columns_need_to_be_told_of_a_header(read):
    with pytest.raises(ValueError, match="give `header`"):
        read("a,one\nb,two\n", "2", "1")
    assert read("label,text\nb,two\n", "2", "1") == [["two"], ["b"]]


def test_labels_that_differ_in_case_need_an_option(read):
    content = "text,label\na,spam\nb,SPAM\n"
    with pytest.raises(ValueError, match="'SPAM' and 'spam' may be one; give `label_case`"):
        read(content)
    assert [read(content, label_case=case)[1] for case in ("keep", "fold")] == [
        ["spam", "SPAM"],
        ["spam"] * 2,
    ]


def test_triples_with_and_without_a_header(saved):
    facts = [(f"e{n}", "near", f"e{n + 1}") for n in range(9)]
    lines = "".join(",".join(fact) + "\n" for fact in facts)
    assert (
        read_triples(saved(lines))
        == read_triples(saved("Facts\nSubject,Predicate,Object\n" + lines))
        == facts
    )
    with pytest.raises(ValueError, match="may be a header"):
        read_triples(saved("from,kind,to\n" + lines))
    assert read_triples(saved("from,kind,to\n" + lines), header=True) == facts
    reordered = "".join(f"{h},{t},{r}\n" for h, r, t in facts)
    with pytest.raises(ValueError, match="more relations than tails"):
        read_triples(saved(reordered))
    assert read_triples(saved(reordered), header=False) == [(h, t, r) for h, r, t in facts]
    assert read_triples(saved("head,tail,relation\n" + reordered)) == facts


def test_slips_in_labels_and_texts(saved):
    with pytest.raises(ValueError, match="only 'Report'; if that is a title"):
        read_labelled(saved("Report,\na,one\n"), "2", "1", header=False)
    with pytest.raises(ValueError, match="more labels than texts"):
        read_labelled(saved("a,one\na,two\na,three\n"), "1", "2", header=False)
    with pytest.raises(ValueError, match="every text is empty"):
        read_labelled(saved("text,label\n,a\n,b\n"))
    with pytest.raises(ValueError, match="line 2 has no __label__"):
        read_labelled(saved("__label__a one\ntwo\n"))
    with pytest.raises(ValueError, match="no column '3', only '1', '2'"):
        read_labelled(saved("a,one two three\n"), "3", "1", header=False)


@pytest.mark.parametrize("delimiter", ["\t", "::", ",", ";", " "])
def test_ratings_without_a_header(saved, delimiter):
    ratings = read_ratings(
        saved("7|031|4.5|900\n8|31|2|901\n".replace("|", delimiter)), *[None] * 3, header=False
    )
    assert [column.tolist() for column in ratings] == [[7, 8], ["031", "31"], [4.5, 2]]


@pytest.mark.parametrize("gap", ["", "NA", "nan"])
def test_a_row_without_a_rating_is_refused_unless_it_is_skipped(saved, gap):
    content = f"user,item,rating\n1,1,{gap}\n2,2,{gap}\n"
    with pytest.raises(ValueError, match="no row has a rating"):
        read_ratings(saved(content), None, None, None, skip_unrated=True)
    path = saved(content + "4,4,5\n")
    with pytest.raises(ValueError, match="line 2: .*--skip-unrated"):
        read_ratings(path, None, None, None)
    assert read_ratings(path, None, None, None, skip_unrated=True).users.tolist() == [4]


def test_quoted_cells_between_tabs_that_were_cut_are_refused(read):
    with pytest.raises(ValueError, match="line 3 .*a quotation mark is unmatched"):
        read('label\ttext\na\t"say ""so"""\nb\t"and th')


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_an_id_that_may_have_a_mark_for_thousands(saved, mark, other):
    def users(*cells, **options):
        content = "user;item;rating\n" + "".join(f"{cell};1;5\n" for cell in cells)
        return read_ratings(saved(content), None, None, None, **options).users.tolist()

    with pytest.raises(ValueError, match="may set off thousands; give `decimal`"):
        users(f"1{mark}205", "7")
    assert users(f"1{mark}205", "7", decimal=other) == users("1\xa0205", "7") == [1205, 7]
    assert users(f"1{mark}205", "7", decimal=mark) == [f"1{mark}205", "7"]
    assert users(f"1{mark}205", "1205") == [f"1{mark}205", "1205"]


def test_a_label_keeps_its_commas(read):
    assert read("__label__100,200 a\n__label__100200 b\n")[1] == ["100,200", "100200"]


@pytest.mark.parametrize("space", "\xa0\u3000")
def test_a_label_that_has_swallowed_its_text_is_refused(read, space):
    with pytest.raises(ValueError, match="line 2 is all label"):
        read(f"__label__a one\n__label__b{space}two{space}words\n")


def test_numbers(saved):
    def read(*cells, **options):
        content = "User ID;item;Rating\n" + "".join(f"a;b;{cell}\n" for cell in cells)
        return read_ratings(saved(content), None, None, None, **options).values.tolist()

    assert read("3,5", "-1e1", "0,125", "1.234,5", "1,234") == [3.5, -10, 0.125, 1234.5, 1.234]
    assert (read("1,234", decimal=","), read("1,234", decimal=".")) == ([1.234], [1234])
    for cells, message in (
        (["1,234"], "decimals or thousands"),
        (["0.5", "0,5"], "not a number"),
        (["inf"], "inf"),
    ):
        with pytest.raises(ValueError, match=f"line .: .*{message}"):
            read(*cells)


def test_a_whole_number_is_one_label_with_or_without_a_point(read):
    assert read("text,label\na,7\nb,7.0\nc,07\nd,v7.0\n")[1] == ["7", "7", "07", "v7.0"]
