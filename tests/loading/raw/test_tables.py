import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest

from nnexport import InputError
from nnexport.loading.raw.columns import given_columns
from nnexport.loading.raw.items import find_items
from nnexport.loading.raw.running import frame_rows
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
        ("text\tlabel\n" + TABS, ".tsv"),
        ("text\tlabel\n" + TABS, ".csv"),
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


@pytest.mark.parametrize(("header", "suffix"), [("", ".txt"), ("Text\n", ".csv")])
def test_one_text_on_each_line(tmp_path, header, suffix):
    content = header + "\r\n\r\n".join(text for text, _ in ROWS)
    assert read(tmp_path, content, suffix) == [(text, None) for text, _ in ROWS]


@pytest.mark.parametrize(
    ("content", "suffix", "texts"),
    [
        ('text\tlabel\n"no end\t1\nso "it" is\t0\nlast\t0\n', ".tsv", ['"no end', 'so "it" is', "last"]),
        ('text\tlabel\n"two\nlines"\t1\n"a ""b"""\t0\n', ".tsv", ["two\nlines", 'a "b"']),
        (
            'text,label\n"good ""really""",1\n"so-called" smart,0\n',
            ".csv",
            ['good "really"', '"so-called" smart'],
        ),
        ('text,label\n"two\n\nlines",1\n', ".csv", ["two\n\nlines"]),
        ("created,author,review,label\n2024-05-01 10:00,A B,fine,1\n", ".csv", ["fine"]),
        ("id,评论,label\n7,很好,1\n", ".csv", ["很好"]),
        ("Satz;Punkte\nsehr gut;1\n", ".csv", ["sehr gut"]),
        ("text\n42\n7\n", ".csv", ["42", "7"]),
        (",0\n0,text\n1,more\n", ".csv", ["text", "more"]),
        ("text\nfine, review\nmore\n", ".csv", ["fine, review", "more"]),
        ("file_name,text\na.png,scanned words\n", ".csv", ["scanned words"]),
    ],
)
def test_which_texts_a_table_holds(tmp_path, content, suffix, texts):
    assert [text for text, _ in read(tmp_path, content, suffix)] == texts


def test_columns_are_chosen_by_name_or_number(tmp_path):
    table = "date,评论,Note,label\n2024-05-01 10:00,很好,a b,1\n"
    assert read(tmp_path, table, columns="评论") == [("很好", "1")]
    assert read(tmp_path, table, columns="note, 评论", label="Date") == [
        (("a b", "很好"), "2024-05-01 10:00")
    ]
    assert read(tmp_path, "a b\tx\t1\n", ".tsv", columns="1", label="3") == [("a b", "1")]
    assert read(tmp_path, table, stored=Settings(columns=["评论"], label="absent")) == [("很好", "1")]
    assert read(tmp_path, "a b\t1\n", ".tsv", stored=Settings(columns=["1"], label="2")) == [("a b", "1")]
    assert read(tmp_path, "id,text\n7,a b\n", stored=Settings(columns=["1"])) == [("a b", None)]
    for header in (table, "feedback,stars\nfine,5\n"):
        with pytest.raises(
            InputError, match=r"Line 1 .* seems to be a header.*Choose among (date|feedback),"
        ):
            read(tmp_path, header, columns="1")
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
    for table in ("a,c\n1,2\n", "c,d\n1,2\n"):
        with pytest.raises(InputError, match=r"has no column `[ab]`"):
            read(tmp_path, table, **options)
    from_one = {"stored": Settings(columns=["1", "2"], label="3"), "takes_text": False}
    assert read(tmp_path, "7,8,9\n", **from_one) == [([7, 8], "9")]
    assert read(tmp_path, ",0,1,2\n0,7,8,9\n", **from_one) == [([7, 8, 9], None)]  # and not 8 and 9
    years = {"stored": Settings(columns=["2020", "2021"]), "takes_text": False}
    assert read(tmp_path, "2021,2020\n2,1\n", **years) == [([1, 2], None)]


@pytest.mark.parametrize(
    ("content", "suffix"), [("t,T\n2,1\n4,3\n", ".csv"), ('{"t": 2, "T": 1}\n{"T": 3, "t": 4}', ".jsonl")]
)
def test_names_that_differ_in_case_are_two_columns(tmp_path, content, suffix):
    options = {"stored": Settings(columns=["T", "t"]), "takes_text": False}
    assert read(tmp_path, content, suffix, **options) == [([1, 2], None), ([3, 4], None)]
    with pytest.raises(InputError, match="has no column `T`"):
        read(tmp_path, content.replace("T", "u"), suffix, **options)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a;b\n88.000;0.5\n", [[88, 0.5]]),
        ("a;b\n88,000;0,5\n", [[88, 0.5]]),
        ("a,b\n88.000,2\n", [[88, 2]]),
        (",0,1\n5,7,8\n2,0,1\n", [[7, 8], [0, 1]]),
        ("0,1,2\n7,8,9\n0,1,2\n", [[7, 8, 9], [0, 1, 2]]),
        ("0,1\n7.0,8.5\n", [[7, 8.5]]),
        (",400,410\n0,7,8\n1,2,3\n", [[7, 8], [2, 3]]),
        (",Unnamed: 0,a\n0,0,7\n", [[7]]),
        (",a,b\nfirst,7,8\n", [[7, 8]]),
        ("5,6\n7,8\n", [[5, 6], [7, 8]]),
    ],
)
def test_decimal_marks_and_what_pandas_writes(tmp_path, content, rows):
    assert [row for row, _ in read(tmp_path, content, takes_text=False)] == rows


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;b\n88.000;2\n", "'88.000' in line 2 .* thousands"),
        ("a;b\n88.000;2,5\n", "'88.000' in line 2 .* thousands"),
        (",a,b\nx,1,2\nTotal,1,2\n\n", "line 3, says 'Total'"),
        ("0,1\n2,3\n", "Line 1 .* could be data, or the header that pandas gives"),
        ("Measured in May\n1,2,3\n4,5,6\n", "has 3 columns, and the first row has 1. Delete titles"),
        ("Measured in May,\n1,2\n", "has data and no name.*delete a title"),
        ("1,?\n2,3\n", "holds '.' in line 1"),
    ],
)
def test_numbers_that_are_ambiguous_are_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, takes_text=False)


@pytest.mark.parametrize("cell", ["1,234", "red", "5%"])
def test_a_cell_that_is_no_plain_number_is_named(tmp_path, cell):
    with pytest.raises(InputError, match=f"column b holds '{cell}' in line 3 "):
        read(tmp_path, f"a;b;label\n1;2;0\n3;{cell};1\n", takes_text=False)


def test_two_sentences_are_a_pair(tmp_path):
    assert read(tmp_path, "hypothesis,premise,label\nb b,a a,2\n") == [(("a a", "b b"), "2")]
    assert read(tmp_path, "question,context\na a,b b\n") == [(("a a", "b b"), None)]


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("title,summary,label\na b,c d,1\n", ".csv", "title, summary of .* could each hold the text"),
        ("text,class,sentiment\na b,x,1\n", ".csv", "class, sentiment of .* could each hold the label"),
        ("a b\t1\tx\nc d\t0\tx\ne f\t0\ty\n", ".tsv", "has no header"),
        ("date,评论,label\n2024-05-01 10:00,很好,1\n", ".csv", "date, 评论 of .*columns="),
        ("Good, really good\nBad, really bad\n" * 4, ".csv", "could be a header.*columns="),
        ("Satz,Klasse\n" + "a b,x\nc d,z\n" * 4, ".csv", "could each hold the text.*columns="),
        ("feedback\ngood film\n", ".csv", "`feedback`, could be a header, a title or a text"),
        ("Reviews of May\n\ntext\ngood film\n", ".csv", "could be a header, a title or a text"),
        ("Reviews\n\nfeedback\ngood film\n", ".csv", "`Reviews`, could be a header or a title"),
        ("Reviews\ntext\ngood film\n", ".csv", "`Reviews`, could be a header or a title"),
        ('text\tlabel\n"no end\t1\nonly 5"\t1\n', ".tsv", "Line 2 .* joins 2 lines"),
        ("text,id\ngood\nfilm,1\n", ".csv", "Line 2 .* has 1 columns"),
        ("text,label\ngood,1\nTotal,1\n", ".csv", "line 3, says 'Total'"),
        ("text,label,text\na,1,b\n", ".csv", "text, text of .* could each hold the text"),
        ("question,context,answers\na,b,\"{'text': ['b']}\"\n", ".csv", "as Python prints it"),
        ("id,label\n1,0\n", ".csv", "no column of text"),
        ("a b\tunsure\nc d\t0\ne f\t1\n", ".tsv", "could be a header, a title or a text"),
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


@pytest.mark.parametrize(
    ("name", "content", "rows", "note"),
    [
        ("a.txt", "\na\n\nb\n", [1, 3], "nothing to feed: lines 1, 3"),
        ("a.csv", 'text\na\n""\n\nb\n', [0, 3], "nothing to feed: lines 3, 4"),
        ("a.csv", ",\nid,text\n1,a\n,\n3,\n4,b\n", [0, 3], "nothing to feed: lines 4, 5"),
        ("a.csv", "id,text\n1,a\n\n2,b\n\n", [0, 1], "line 3. They do not count"),
        ("a.csv", "id,text\n1,a\nid,text\n2,b\n", [0, 2], "repeat the header: line 3"),
        ("a.csv", "Reviews of May\n\nid,text\n1,a\n2,b\n", [0, 1], "Left out line 1 "),
        ("a.csv", "Reviews\nid,text\n1,a\n2,b\n", [0, 1], "Left out line 1 "),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n{}\n"b"\n', [0, 3], "nothing to feed: lines 2, 3"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"}\n', [0, 1], "line 2. They do not count"),
    ],
)
def test_what_is_left_out_is_named_and_moves_no_row(tmp_path, name, content, rows, note):
    (tmp_path / name).write_text(content)
    found = find_items(tmp_path / name, takes_text=lambda: True)
    assert [(x.row, x.source) for x in found.items] == list(zip(rows, "ab", strict=True))
    assert note in " ".join(found.notes)


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("header", [["text"], ["0"], ["", "0"], ["", "feedback"], ["id", "text"]])
def test_any_text_that_the_csv_module_writes_keeps_its_row(tmp_path, separator, header):
    texts = ["good\nfilm", "text", 'a "b", c; d', "one,\n\ntwo\tthree\nfour", "0", '"', "the end"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [[n, text][-len(header) :] for n, text in enumerate(texts)]
        csv.writer(file, delimiter=separator).writerows([header, *rows])
    found = find_items(tmp_path / "a.csv", takes_text=lambda: True)
    assert [(x.row, x.source) for x in found.items] == list(enumerate(texts))


def test_a_question_comes_before_its_context_and_its_answer_is_the_label(tmp_path):
    assert read(tmp_path, "title,context,Answer,question\nt,c c,3.50,q q\n") == [(("q q", "c c"), "3.50")]
    answers = [{"text": ["é", "b"], "answer_start": [0, 2]}, [{"text": "é"}], ["é"], {"text": []}, "é"]
    lines = [json.dumps({"context": "c", "question": "q", "answers": x}) for x in answers]
    lines.append('{"context": "c", "question": "q", "answers": 3.50}')
    labels = [label for _, label in read(tmp_path, "\n".join(lines), ".jsonl")]
    assert labels == ['["é", "b"]', '["é"]', '["é"]', "[]", "é", "3.50"]


@pytest.mark.parametrize("takes_text", [False, None])
@pytest.mark.parametrize(
    ("header", "file", "options"),
    [
        ("path,text", "a.wav", {}),
        ("file_name,label", "a.png", {}),
        ("x,y", "a.flac", {"columns": "x", "label": "y"}),
    ],
)
def test_a_table_names_files_from_its_own_folder(tmp_path, header, file, options, takes_text):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips" / file).touch()
    table = f"{header}\nclips/{file},1990\nclips\\{file},two words\n"
    found = read(tmp_path, table, **options, takes_text=takes_text)
    assert found == [(tmp_path / "clips" / file, label) for label in ("1990", "two words")]
    with pytest.raises(InputError, match=f"no file .*{file}, which line 4 of"):
        read(tmp_path, f"{table}{file},x\n", **options, takes_text=takes_text)


NAMED = Settings(columns=["age", "bmi", "dose"])


@pytest.mark.parametrize("header", ["2,0,1", "2020,2021,2022", "1990,2005,2020", "1,2,3"])
@pytest.mark.parametrize("stored", [None, NAMED])
def test_a_header_of_numbers_is_never_fed(tmp_path, header, stored):
    with pytest.raises(InputError, match="could be data, or a header of numbers"):
        read(tmp_path, f"{header}\n0.1,0.2,3.0\n0.4,0.5,6.0\n", stored=stored, takes_text=False)


def test_a_header_of_numbers_is_read_once_it_is_named(tmp_path):
    assert read(tmp_path, "2,0,1\n7,8,9\n", columns="0,1,2", takes_text=False) == [([8, 9, 7], None)]


def test_whole_numbers_among_their_like_are_data(tmp_path):
    assert len(read(tmp_path, "63,1,2\n67,0,1.5\n41,1,3\n", takes_text=False)) == 3


def test_a_doubled_carriage_return_ends_one_line(tmp_path):
    (file := tmp_path / "data.csv").write_bytes(b"text\r\r\ngood\r\r\n\r\r\nlate\r\r\nbad\r\r\n")
    assert [(x.row, x.source) for x in find_items(file).items] == [(0, "good"), (2, "late"), (3, "bad")]


@pytest.mark.parametrize(
    ("header", "columns", "stored", "is_noted"),
    [
        ("dose,age,bmi\n", None, NAMED, False),
        ("dose,age,bmi\n", "age,bmi", None, False),
        ("dose,age,target\n", "dose,age", None, True),
        ("dose,age,bmi\n", None, None, True),
        ("", None, NAMED, True),
    ],
)
def test_the_columns_get_a_note_only_if_they_were_assumed(tmp_path, header, columns, stored, is_noted):
    (file := tmp_path / "data.csv").write_text(f"{header}0.1,0.2,0.3\n")
    assert bool(find_items(file, given_columns(columns, None, stored), lambda: False).notes) == is_noted


def test_a_data_frame_with_a_name_twice_is_refused():
    frame = SimpleNamespace(columns=["age", "bmi", "age"], to_dict=lambda _: [{"age": 3, "bmi": 2}])
    with pytest.raises(InputError, match="same name"):
        frame_rows(frame)
