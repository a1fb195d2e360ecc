import pytest

from nnexport import InputError
from nnexport.loading.raw.tables import read_texts

ROWS = [("a fine, warm film", "1"), ('he said "dull"', "0"), ("très bien; oui", "1"), ("not for me", "0")]
CLEAN = 'text,label\n"a fine, warm film",1\n"he said ""dull""",0\ntrès bien; oui,1\nnot for me,0\n'
TABS = "".join(f"{text}\t{label}\n" for text, label in ROWS)


def read(tmp_path, content, suffix=".csv"):
    (file := tmp_path / f"data{suffix}").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return [(row.text, row.label) for row in read_texts(file)[0]]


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


def test_a_quote_that_opens_a_text_between_tabs_stays(tmp_path):
    assert read(tmp_path, '"no end\t1\nso it is\t0\n', ".tsv") == [('"no end', "1"), ("so it is", "0")]


def test_two_sentences_are_a_pair(tmp_path):
    assert read(tmp_path, "hypothesis,premise,label\nb b,a a,2\n") == [(("a a", "b b"), "2")]


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("title,summary,label\na b,c d,1\n", ".csv", "title, summary of .* could each hold the text"),
        ("text,class,sentiment\na b,x,1\n", ".csv", "class, sentiment of .* could each hold the label"),
        ("a b\t1\tx\nc d\t0\tx\ne f\t0\ty\n", ".tsv", "column 2, column 3 of .* could each hold the labels"),
        ("text,label\nfine, I think,1\n", ".csv", "Line 2 .* has 3 columns"),
        ("height,label\n1.5,1\n", ".csv", "no column of text"),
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
