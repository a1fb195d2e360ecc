import importlib
import os
import sys

import pytest

from nnexport.loading import edits
from nnexport.loading.importing import import_function


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.startswith("own_"):
            del sys.modules[name]


def write(file, text):
    """Always with the same time, as two edits within a second have for Python's bytecode."""
    os.makedirs(os.path.dirname(file) or ".", exist_ok=True)
    with open(file, "w") as opened:
        opened.write(text)
    os.utime(file, (1e9, 1e9))


def function(spec):
    return import_function("--preprocess", spec)


@pytest.mark.parametrize("imported_by_the_user", [False, True])
@pytest.mark.parametrize("spec", ["own_a.py:f", "own_a:f"])
def test_an_edited_file_is_imported_again(spec, imported_by_the_user):
    write("own_a.py", "def f(): return 0")
    if imported_by_the_user:
        importlib.import_module("own_a")
    for value in (1, 2):
        write("own_a.py", f"def f(): return {value}")
        assert function(spec)() == value
    assert function(spec) is function(spec)


@pytest.mark.parametrize(
    "code",
    [
        "from own_between import K\ndef f(): return K",
        "import importlib\nK = importlib.import_module('own_b').K\ndef f(): return K",
        "def f():\n    import own_b\n    return own_b.K",
    ],
)
def test_an_edit_reaches_every_file_that_imports_it(code):
    write("own_a.py", code)
    write("own_c.py", code)
    write("own_between.py", "from own_b import K")
    for value in (1, 2, 3):
        write("own_b.py", f"K = {value}")
        assert [function(f"own_{x}.py:f")() for x in "ac"] == [value, value]


@pytest.mark.parametrize("spec", ["own_p/a.py:f", "own_p.a:f"])
@pytest.mark.parametrize("is_namespace", [False, True])
def test_an_edit_in_a_package(spec, is_namespace):
    if not is_namespace:
        write("own_p/__init__.py", "")
    write("own_p/own_a.py", f"from {'own_p' if is_namespace else '.'} import b\ndef f(): return b.K")
    for value in (1, 2):
        write("own_p/b.py", f"K = {value}")
        assert function(spec.replace("a", "own_a"))() == value


def test_two_folders_each_have_their_own_sibling():
    for folder in "xy":
        write(f"{folder}/own_a.py", "from own_b import K\ndef f(): return K")
        write(f"{folder}/own_b.py", f"K = {folder!r}")
    assert [function(f"{folder}/own_a.py:f")() for folder in "xyx"] == list("xyx")


def test_a_module_from_before_the_program_keeps_what_the_program_set(monkeypatch):
    write("own_b.py", "K = 1")
    importlib.import_module("own_b").K = 5
    monkeypatch.setattr(edits, "_process_start", lambda: float("inf"))
    for value in (1, 2):
        write("own_a.py", f"import own_b\ndef f(): return own_b.K + {value}")
        assert function("own_a.py:f")() == 5 + value
