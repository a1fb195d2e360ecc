"""A session is one version of its folder, whatever happens to the folder during or after `load`."""

import shutil

import pytest

import nnexport
from nnexport import InputError
from nnexport.runtimes import session as sessions
from tests.runtimes.test_predicting import text_result


def other_result(folder):
    """It has a fixed length, swaps the ids of b and c, and renames the classes."""
    file = text_result(folder, "1, 6", id2label={0: "new", 1: "newer"}) / "tokenizer.json"
    file.write_text(file.read_text().replace('"b": 1', '"b": 2').replace('"c": 2', '"c": 1'))


def answer(session):
    (found,) = session.predict(["c c b"])
    return session.inputs[0].shape[1], found["label"], found["logits"].tolist()


@pytest.mark.parametrize("change", [shutil.rmtree, other_result])
def test_a_folder_may_change_after_load(tmp_path, change):
    session = nnexport.load(text_result(tmp_path))
    change(tmp_path)
    assert answer(session) == ("sequence", "=sum", [5, 3])


@pytest.mark.parametrize("step", ["read_report", "open_runner", "SavedFiles"])
def test_a_folder_that_is_replaced_during_load_is_read_again(tmp_path, monkeypatch, step):
    folder, new, original = text_result(tmp_path / "result"), tmp_path / "new", getattr(sessions, step)
    other_result(new)

    def then_replace(*arguments, **options):
        value = original(*arguments, **options)
        if folder.exists() and new.exists():
            folder.rename(tmp_path / "old")
            new.rename(folder)
        return value

    monkeypatch.setattr(sessions, step, then_replace)
    assert answer(nnexport.load(folder)) == (6, "new", [4, 3])


def test_a_folder_that_keeps_changing_is_refused(tmp_path, monkeypatch):
    def after_a_change(folder, original=sessions.read_report):
        with (folder / "labels.txt").open("a") as file:
            file.write("more\n")
        return original(folder)

    monkeypatch.setattr(sessions, "read_report", after_a_change)
    with pytest.raises(InputError, match="kept changing"):
        nnexport.load(text_result(tmp_path))


def test_an_item_beyond_the_limit_is_refused(tmp_path):
    session, half = nnexport.load(text_result(tmp_path)), "b " * 250_000
    with pytest.warns(match="were cut"):
        assert session.predict([half + half])[0]["logits"].tolist() == [6, 6]
    with pytest.raises(InputError, match="1,000,001 characters in item 0, and the limit is 1,000,000"):
        session.predict([(half, half + "c")])
