import numpy as np
import pytest

from nnexport import InputError
from nnexport.loading.raw.columns import given_columns
from nnexport.loading.raw.items import find_items
from nnexport.results.records import Settings

ROWS = [("a fine, warm film", "1"), ('he said "dull"', "0"), ("très bien; oui", "1"), ("not for me", "0")]
CLEAN = 'text,label\n"a fine, warm film",1\n"he said ""dull""",0\ntrès bien; oui,1\nnot for me,0\n'
TABS = "".join(f"{text}\t{label}\n" for text, label in ROWS)


def read(tmp_path, content, suffix=".csv", columns=None, label=None, stored=None, takes_text=True):
    (file := tmp_path / f"data{suffix}").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    found = find_items(file, given_columns(columns, label, stored), lambda: takes_text)
    return [(x.source.tolist() if found.kind == "row" else x.source, x.label) for x in found.items]


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (CLEAN, ".csv"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ".CSV"),
        (CLEAN.replace("\n", "\n\n,\n").replace("text,label", " Text , LABELS"), ".csv"),
        ("Reviews of May,\n\n" + CLEAN + "text,label\n", ".csv"),
        (
            "sep=;\nreview;sentiment\n"
            + TABS.replace("très bien; oui", '"très bien; oui"').replace("\t", ";"),
            ".csv",
        ),
        (
            "id,label,text\n"
            + "".join(f'{n},{y},"{x.replace(chr(34), 2 * chr(34))}"\n' for n, (x, y) in enumerate(ROWS)),
            ".csv",
        ),
        (CLEAN.partition("\n")[2], ".csv"),
        (TABS, ".tsv"),
        (TABS, ".csv"),
        ("sentence|label\n" + TABS.replace("\t", "|"), ".tsv"),
        (
            '{"text": "a fine, warm film", "label": 1}\n\n'
            '{"Label": "0", "text": "he said \\"dull\\"", "x": []}\n'
            '{"text": "tr\\u00e8s bien; oui", "label": 1}\r\n{"text": "not for me", "label": 0}',
            ".jsonl",
        ),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content, suffix):
    assert read(tmp_path, content, suffix) == ROWS


@pytest.mark.parametrize(("header", "suffix"), [("", ".txt"), ("Text\n", ".csv"), ("", ".csv")])
def test_one_text_on_each_line(tmp_path, header, suffix):
    content = header + "\r\n\r\n".join(text for text, _ in ROWS)
    assert read(tmp_path, content, suffix) == [(text, None) for text, _ in ROWS]


@pytest.mark.parametrize(
    ("content", "suffix", "texts"),
    [
        (
            '"no end\t1\nso it is\t0\nonly 5"\t1\nlast\t0\n',
            ".tsv",
            ['"no end', "so it is", 'only 5"', "last"],
        ),
        ('text\tlabel\n"two\nlines"\t1\n"a ""b"""\t0\n', ".tsv", ["two\nlines", 'a "b"']),
        (
            'text,label\n"good ""really""",1\n"so-called" smart,0\n',
            ".csv",
            ['good "really"', '"so-called" smart'],
        ),
        ('text,label\n"two\n\nlines",1\n', ".csv", ["two\n\nlines"]),
        ("created,author,review,label\n2024-05-01 10:00,A B,fine,1\n", ".csv", ["fine"]),
        ("id,评论,label\n7,很好,1\n", ".csv", ["很好"]),
        ("Satz;Note\nsehr gut;1\n", ".csv", ["sehr gut"]),
        ("text\n42\n7\n", ".csv", ["42", "7"]),
        ("pos,a b\nneg,c d\npos,e f\nneg,g h\n", ".csv", ["a b", "c d", "e f", "g h"]),
    ],
)
def test_which_texts_a_table_holds(tmp_path, content, suffix, texts):
    assert [text for text, _ in read(tmp_path, content, suffix)] == texts


def test_columns_are_chosen_by_name_or_number(tmp_path):
    table = "date,评论,Note,label\n2024-05-01 10:00,很好,a b,1\n"
    assert read(tmp_path, table, columns="评论") == [("很好", "1")]
    assert read(tmp_path, table, columns="note, 评论", label="1") == [(("a b", "很好"), "2024-05-01 10:00")]
    assert read(tmp_path, "a b\tx\t1\n", ".tsv", columns="1", label="3") == [("a b", "1")]
    assert read(tmp_path, table, stored=Settings(columns=["评论"], label="absent")) == [("很好", "1")]
    with pytest.raises(InputError, match="has no column `body`, but date, 评论"):
        read(tmp_path, table, columns="body")


@pytest.mark.parametrize(
    "content",
    [
        "a,b,label\n1.5,-2,1\n1e3,,0\n",
        "A;B;Target\r\n1,5;-2;1\r\n1000;NA;0\r\n",
        ",label,a,category\n0,1,1.5,-2\n1,0,1000,nan\n",
        "Measured in May\n\nfirst\tsecond\ty\n1.5\t-2\t1\n1000\t\t0\n",
    ],
)
def test_a_table_of_numbers(tmp_path, content):
    rows, labels = zip(*read(tmp_path, content, takes_text=False), strict=True)
    np.testing.assert_array_equal(rows, [[1.5, -2], [1000, np.nan]])
    assert labels == ("1", "0")


def test_numbers_are_fed_in_the_order_that_the_result_was_made_with(tmp_path):
    options = {"stored": Settings(columns=["a", "b"]), "takes_text": False}
    assert read(tmp_path, "id,B,A\nx7,2,1\n", **options) == [([1, 2], None)]
    assert read(tmp_path, "1,2\n3,4\n", **options) == [([1, 2], None), ([3, 4], None)]
    with pytest.raises(InputError, match="has no column `b`"):
        read(tmp_path, "a,c\n1,2\n", **options)


@pytest.mark.parametrize("cell", ["1,234", "red", "5%"])
def test_a_cell_that_is_no_plain_number_is_named(tmp_path, cell):
    with pytest.raises(InputError, match=f"column b holds '{cell}' in line 3 .*--columns"):
        read(tmp_path, f"a;b;label\n1;2;0\n3;{cell};1\n", takes_text=False)


def test_two_sentences_are_a_pair(tmp_path):
    assert read(tmp_path, "hypothesis,premise,label\nb b,a a,2\n") == [(("a a", "b b"), "2")]
    assert read(tmp_path, "question,context\na a,b b\n") == [(("a a", "b b"), None)]


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("title,summary,label\na b,c d,1\n", ".csv", "title, summary of .* could each hold the text"),
        ("text,class,sentiment\na b,x,1\n", ".csv", "class, sentiment of .* could each hold the label"),
        ("a b\t1\tx\nc d\t0\tx\ne f\t0\ty\n", ".tsv", "columns 1, 3 of .* could each .*--columns"),
        ("date,评论,label\n2024-05-01 10:00,很好,1\n", ".csv", "date, 评论 of .*--columns"),
        ("Good, really good\nBad, really bad\n" * 4, ".csv", "could each hold the text.*--columns"),
        ("Satz,Klasse\n" + "a b,x\nc d,z\n" * 4, ".csv", "could each hold the text.*--columns"),
        ("id,label\n1,0\n", ".csv", "no column of text"),
        ("a b\tunsure\nc d\t0\ne f\t1\n", ".tsv", "could each hold the text.*--columns"),
        ("a b\t1\nc d\t0\n", ".txt", "Every line .* holds a tab"),
        ('text,label\n"no end,1\nb,0\n', ".csv", "Line 2 .* opens a quote"),
        ("text,label\nfine, I think,1\n", ".csv", "Line 2 .* has 3 columns"),
        ('{"text": "a"}\n{"text": ', ".jsonl", "Line 2 .* is not JSON"),
        (CLEAN.encode("cp1252"), ".csv", "not UTF-8"),
        (CLEAN.encode("utf-16"), ".csv", "not UTF-8"),
        ("text,label\n", ".csv", "holds no text"),
        (",,\n", ".csv", "holds no text"),
        ("\n", ".txt", "holds no text"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, suffix, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, suffix)


def test_an_empty_row_keeps_its_number_and_is_named(tmp_path):
    (file := tmp_path / "rows.csv").write_text(",\na,b\n1,2\n,\n\n3,4\n")
    found = find_items(file, given_columns(None, None), lambda: False)
    assert [(x.source.tolist(), x.row) for x in found.items] == [([1, 2], 0), ([3, 4], 2)]
    assert "Left out 1 rows" in found.notes[-1]
