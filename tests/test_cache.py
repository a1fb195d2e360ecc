"""The store: what it gives back, who may read it, how large it grows, and what a bad disk costs."""

import errno
import os
import pickle
import shutil
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nnexport import cache as store
from nnexport.cache import Cache, private_folder

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def place(*parts):
    """As a new run finds it."""
    return Cache(private_folder()).at(*parts, stage="a stage")


def test_a_later_run_gets_what_the_first_one_did():
    columns = np.arange(6, dtype=np.int8).reshape(2, 3).T
    value = {
        "a": columns,
        "again": columns[:],
        "some": np.arange(9.0)[::2],
        "b": (np.float32(0.1), np.inf, None),
    }
    first, later = place(1), place(1)
    for found in (first.kept(lambda: value), first.kept(pytest.fail), later.kept(pytest.fail)):
        assert found["a"] is found["again"] and found["a"].strides == columns.strides
        assert found["a"].dtype == np.int8 and np.array_equal(found["a"], columns)
        assert found["some"].flags.c_contiguous and found["some"].tolist() == [0, 2, 4, 6, 8]
        assert found["b"] == [float(np.float32(0.1)), np.inf, None] and type(found["b"][0]) is float
    assert (first.reused, later.reused) == ([], ["a stage"])


def test_different_parts_give_different_keys():
    x = np.zeros(2, np.int32)
    parts = [
        1,
        1.0,
        "1",
        b"1",
        None,
        [1, 2],
        [[1], 2],
        [1, [2]],
        {"a": 1},
        x,
        x.reshape(1, 2),
        x.view("f"),
        x + 1,
    ]
    assert len({Cache().at(part).key for part in parts}) == len(parts)
    with pytest.raises(TypeError):
        Cache().at(Path("a path"))


def test_no_damage_to_an_entry_gives_another_value(cache_folder):
    x = np.arange(5000, dtype=np.int16)
    place(1).write({"x": x, "n": 12345})
    (file,) = cache_folder.iterdir()
    whole = file.read_bytes()
    places = [*range(400), len(whole) // 2, *range(len(whole) - 250, len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in places]
    missed = 0
    for content in [*flipped, *(whole[:n] for n in (0, 10, len(whole) // 2, len(whole) - 1))]:
        file.write_bytes(content)
        found = place(1).read()
        missed += found is None
        assert found is None or (
            found["n"] == 12345 and found["x"].dtype == x.dtype and np.array_equal(found["x"], x)
        )
    assert missed > 300  # the other bytes are dates and the like


def test_files_are_copied_out_or_else_made_again(cache_folder, tmp_path):
    def run(name, content):
        (folder := tmp_path / name).mkdir()
        place(1).kept_files(folder, ["a", "b"], lambda: (folder / "a").write_text(content))
        return {file.name: file.read_text() for file in folder.iterdir()}

    assert run("first", "made once") == run("second", "not made") == {"a": "made once"}
    (file,) = cache_folder.iterdir()
    file.write_bytes(file.read_bytes().replace(b"made once", b"made 0nce"))
    assert run("third", "made again") == {"a": "made again"}


def test_an_entry_under_another_name_is_not_read(cache_folder):
    place(1).write("one")
    next(cache_folder.iterdir()).rename(cache_folder / f"{place(2).key}.zip")
    assert place(2).read() is None


def test_an_entry_that_holds_a_pickle_runs_nothing(cache_folder, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    key = place(1).key
    with zipfile.ZipFile(cache_folder / f"{key}.zip", "w") as archive:
        archive.comment = key.encode()
        archive.writestr("value.json", '{"$array": 0}')
        with archive.open("0.npy", "w") as stream:
            np.lib.format.write_array_header_1_0(stream, {"descr": "|O", "fortran_order": False, "shape": ()})
            pickle.dump(Touch(), stream)
    assert place(1).read() is None and not (tmp_path / "ran").exists()


@posix
def test_only_the_user_may_read_it(cache_folder, monkeypatch):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)
    place(1).write("private")
    assert [stat.S_IMODE(x.stat().st_mode) for x in (cache_folder, *cache_folder.iterdir())] == [0o700, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: cache_folder.stat().st_uid + 1)
    assert private_folder() is None  # somebody else's


@pytest.mark.parametrize("variable", ["", "relative"])
def test_it_lies_in_the_home_folder_unless_the_variable_names_another(variable, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", variable)
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    assert private_folder() == tmp_path / ".cache" / "nnexport"


@pytest.mark.parametrize("limit", ["size", "disk"])
def test_the_entries_that_were_used_longest_ago_make_room(limit, cache_folder, monkeypatch):
    if limit == "size":
        monkeypatch.setattr(store, "MOST_BYTES", 3_500_000)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=35_000_000))
    (left := private_folder() / "left by a killed run.part").touch()
    os.utime(left, (0, 0))
    for number in range(3):
        place(number).write(number)
        os.utime(cache_folder / f"{place(number).key}.zip", (1 + number,) * 2)
    place(0).read()
    place(3).write(3)
    place(4).write(np.zeros(4_000_000, np.uint8))  # too large, so it displaces nothing
    assert [place(number).read() for number in range(5)] == [0, None, 2, 3, None]
    assert not left.exists()


@pytest.mark.parametrize(
    ("call", "code"), [("numpy.lib.format.write_array", errno.ENOSPC), ("tempfile.mkstemp", errno.EROFS)]
)
def test_a_full_or_read_only_disk_costs_only_the_time(call, code, cache_folder, monkeypatch):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, fail)
    assert place(1).kept(lambda: np.ones(2)).tolist() == [1, 1]
    assert not list(cache_folder.iterdir())


def test_there_is_no_cache_where_its_folder_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert private_folder() is None and place(1).kept(lambda: 5) == 5


def test_runs_that_write_read_and_drop_entries_at_once_see_only_whole_ones(monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 2_500_000)

    def run(number):
        return (place(number % 3).kept(lambda: np.full(100_000, number % 3)) == number % 3).sum()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, range(100))) == {100_000}
