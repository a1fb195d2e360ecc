import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nnexport.errors import InputError
from nnexport.paths import files_in
from nnexport.report.html import write_report
from nnexport.results.folder import check_destination, read_report, staged
from nnexport.results.records import Engine, Gpu, Histogram, Settings, Size
from tests.report.samples import make_report, measured

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


def write(path, model="new"):
    with staged(path) as folder:
        (folder / "model.onnx").write_text(model)
        write_report(folder, make_report(layers=[]))


@pytest.fixture
def earlier(tmp_path):
    write(tmp_path / "out [1]", "earlier")
    return tmp_path / "out [1]"


def write_in_another_process(path, body):
    script = f"""
import os, pathlib, resource, signal, sys
from nnexport.results.folder import staged
with staged(sys.argv[1]) as folder:
    (folder / "model.onnx").write_text("new")
    {body}
"""
    return subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)


def test_a_result_is_replaced_whole(earlier):
    (earlier / "model.onnx.data").write_text("stale")
    write_report(earlier, make_report())
    (earlier / ".DS_Store").touch()
    earlier.chmod(0o750)
    write(earlier)
    assert sorted(os.listdir(earlier)) == ["model.onnx", "report.html", "report.json"]
    assert (earlier / "model.onnx").read_text() == "new"
    assert os.listdir(earlier.parent) == [earlier.name]
    assert earlier.stat().st_mode & 0o777 == 0o750


def test_a_layers_subfolder_is_replaced_unless_someone_added_to_it(earlier):
    def add_layer():
        (earlier / "1_Pooling").mkdir()
        (earlier / "1_Pooling/config.json").write_text("{}")
        write_report(earlier, make_report())

    add_layer()
    write(earlier)
    add_layer()
    (earlier / "1_Pooling/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"1_Pooling/notes\.txt"):
        write(earlier)


def test_a_new_folder_gets_its_parents_and_the_usual_permissions(tmp_path):
    write(tmp_path / "a" / "b")
    assert (tmp_path / "a" / "b").stat().st_mode == (tmp_path / "a").stat().st_mode


def test_a_link_stays_a_link(earlier):
    link = earlier.with_name("link")
    link.symlink_to(earlier)
    write(link)
    assert link.is_symlink()
    assert (earlier / "model.onnx").read_text() == "new"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"out": ""}, "it is a file"),
        ({"out/thesis.tex": ""}, "holds thesis.tex"),
        ({"out/model.onnx": ""}, "no report.json of nnexport's"),
        ({"out/report.json": '{"format": 1}'}, "no report.json of nnexport's"),
        ({"out/report.json": '{"format": 9}'}, "no report.json of nnexport's"),
        ({"out/model.onnx/inner": ""}, "holds model.onnx"),
    ],
)
def test_what_is_not_ours_is_never_overwritten(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    for attempt in (check_destination, write):
        with pytest.raises(InputError, match=message):
            attempt(tmp_path / "out")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx.data", "model.engine", "model.onnx"])
def test_a_users_file_under_one_of_our_names_is_never_removed(earlier, name):
    (earlier / name).write_text("my own!")  # as long as the earlier model
    before = contents(earlier.parent)
    with pytest.raises(InputError, match=f"holds {name}, which nnexport did not write"):
        write(earlier)
    assert contents(earlier.parent) == before


def without_checksums(folder, **fields):
    """The report as the first release wrote it."""
    report = make_report(size=Size(fp32_bytes=1, result_bytes=len("earlier")), **fields)
    (folder / "report.json").write_text(report.model_dump_json(exclude={"files"}))


@pytest.mark.parametrize(
    ("trtexec", "ours", "theirs"),
    [("trtexec", "model.engine", "model.pt2"), (None, "model.pt2", "model.engine")],
)
def test_a_report_without_checksums_accounts_for_an_engine_only_if_it_built_one(
    earlier, trtexec, ours, theirs
):
    gpu = Gpu(profile={}, trtexec=trtexec)
    without_checksums(earlier, gpu=gpu)
    (earlier / ours).write_text("built")
    with pytest.raises(InputError, match=ours):
        check_destination(earlier)
    gpu.engine = Engine(library="any", version="1", device=None)
    without_checksums(earlier, gpu=gpu)
    check_destination(earlier)
    for name in (theirs, "model.onnx"):
        (earlier / name).write_text("the user's own")
    with pytest.raises(InputError, match="and 1 more"):
        check_destination(earlier)


def test_a_model_beside_a_drift_report_is_the_users(tmp_path):
    write_report(tmp_path, make_report(size=None, files={"model.onnx": "that of the measured folder"}))
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(InputError, match=r"holds model\.onnx"):
        write(tmp_path)


def test_a_link_in_the_folder_is_the_users(earlier):
    (earlier / "model.onnx").symlink_to((earlier / "model.onnx").rename(earlier.with_name("kept.onnx")))
    with pytest.raises(InputError, match=r"holds model\.onnx"):
        write(earlier)


@pytest.mark.parametrize("stored", sorted(Path(__file__).parents[1].glob("stored/*/result")))
def test_a_released_result_is_replaced(stored, tmp_path):
    write(shutil.copytree(stored, tmp_path / "out"))
    assert (tmp_path / "out" / "model.onnx").read_text() == "new"


def test_a_file_that_the_run_reads_is_never_removed(earlier, monkeypatch):
    monkeypatch.chdir(earlier.parent)
    Path("links").mkdir()
    Path("links/model.pt").symlink_to(earlier / "model.onnx")
    for read in (earlier, f"links/../{earlier.name}/model.onnx", "links/model.pt", "links"):
        with pytest.raises(InputError, match="this run reads it"):
            check_destination(earlier.name, files_in(None, read))


def test_a_folder_named_like_a_leftover_stays(earlier):
    backup = earlier.with_name(f".{earlier.name}.nnexport-mybackup")
    shutil.copytree(earlier, backup)
    before = contents(backup)
    write(earlier)
    assert contents(backup) == before


def test_a_file_saved_during_the_run_is_not_lost(earlier):
    with pytest.raises(InputError, match=r"notes\.txt"), staged(earlier):
        (earlier / "notes.txt").write_text("mine")
    assert (earlier / "notes.txt").read_text() == "mine"


def test_a_report_alone_never_replaces_a_model(earlier):
    with pytest.raises(InputError, match="report alone"), staged(earlier) as folder:
        write_report(folder, make_report(layers=[]))
    assert (earlier / "model.onnx").read_text() == "earlier"


def test_places_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        check_destination(tmp_path / "file" / "out")
    with pytest.raises(InputError, match="Cannot write"):
        check_destination(tmp_path / ("n" * 300))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="working directory"):
        check_destination(".")


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (RuntimeError(), RuntimeError),
        (OSError(errno.ENOSPC, "No space left on device"), InputError),
    ],
)
def test_a_failure_changes_nothing(earlier, failure, raised):
    before = contents(earlier.parent)
    with pytest.raises(raised), staged(earlier) as folder:
        (folder / "model.onnx").write_text("half")
        raise failure
    assert contents(earlier.parent) == before


def test_an_interrupt_between_the_two_renames_changes_nothing(earlier, monkeypatch):
    before, rename = contents(earlier.parent), Path.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(earlier)
    assert contents(earlier.parent) == before


@posix_only
def test_sigterm_changes_nothing(earlier):
    before = contents(earlier.parent)
    assert write_in_another_process(earlier, "signal.raise_signal(signal.SIGTERM)").returncode == 143
    assert contents(earlier.parent) == before


@posix_only
def test_a_write_that_the_system_cuts_short_changes_nothing(earlier):
    before = contents(earlier.parent)
    body = (
        "resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)); (folder / 'model.onnx').write_text('x' * 999)"
    )
    assert "InputError: There is no room" in write_in_another_process(earlier, body).stderr
    assert contents(earlier.parent) == before


@posix_only
def test_a_run_killed_between_the_two_renames_is_recovered(earlier):
    before = contents(earlier.parent)
    body = "pathlib.Path.rename = lambda *paths: (os.rename(*paths), signal.raise_signal(signal.SIGKILL))"
    assert write_in_another_process(earlier, body).returncode == -signal.SIGKILL
    assert not earlier.exists()
    check_destination(earlier)
    assert contents(earlier.parent) == before


def test_a_live_run_is_not_taken_for_a_leftover(earlier):
    with staged(earlier) as folder:
        (folder / "model.onnx").write_text("slow run")
        write(earlier, "quick run")
    assert (earlier / "model.onnx").read_text() == "slow run"


def test_a_report_reads_back_as_written(tmp_path):
    write_report(tmp_path, make_report())
    assert read_report(tmp_path) == make_report()


def test_figures_that_are_not_finite_are_null_and_read_back(tmp_path):
    histogram = Histogram(low=-math.inf, high=math.nan, reference=[1], result=[0])
    layer = measured("a", math.nan, math.inf, channel_error=[1, math.nan], histogram=histogram)
    write_report(tmp_path, make_report(layers=[layer], settings=Settings(max_drift=math.inf)))
    json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    report = read_report(tmp_path)
    assert report.layers[0].local_error is None
    assert math.isnan(report.layers[0].channel_error[1])
    assert report.settings.max_drift == math.inf


def test_fields_added_by_a_later_release_are_ignored(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(make_report().model_dump() | {"later": 1}))
    assert read_report(tmp_path) == make_report()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        ("", "not JSON"),
        ('{"format": 1, "outputs": [', "not JSON"),
        ("[]", "not written by nnexport"),
        ('{"format": 2, "all": "different"}', "in format 2, and this nnexport reads up to format 1"),
        ('{"format": 1, "outputs": [], "layers": [], "passes": []}', r"damaged \(model: Field required\)"),
    ],
)
def test_an_unreadable_report_is_explained(tmp_path, text, message):
    if text is not None:
        (tmp_path / "report.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_report(tmp_path)
