"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
import tomllib
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest

from nnexport.results.records import TargetName

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "nnexport").rglob("*.py"))


def imported(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts(package):
    """Each file or folder directly in the package, with the others of them that it imports."""
    folder, prefix, found = ROOT / package.replace(".", "/"), f"{package}.", {}
    for file in folder.rglob("*.py"):
        part = file.relative_to(folder).parts[0].removesuffix(".py")
        own = (name for name in imported(file) if name.startswith(prefix))
        names = {name.removeprefix(prefix).split(".")[0] for name in own}
        found.setdefault(part, set()).update(names - {part})
    return found


def test_the_parts_of_the_toolkit_form_no_cycle():
    order = list(graphlib.TopologicalSorter(parts("nnexport")).static_order())
    assert order.index("graph") < order.index("passes") < order.index("jobs") < order.index("cli")


def test_passes_do_not_import_each_other():
    assert [name for name, imports in parts("nnexport.passes").items() if imports] == ["sequence"]


def test_no_code_compares_a_targets_name():
    names = set(get_args(TargetName))
    for file in SOURCES:
        comparisons = (
            node for node in ast.walk(ast.parse(file.read_text("utf-8"))) if type(node) is ast.Compare
        )
        for parts_compared in (list(ast.walk(node)) for node in comparisons):
            of_a_target = any(
                "target" in (getattr(x, "attr", ""), getattr(x, "id", "")) for x in parts_compared
            )
            assert not (of_a_target and any(getattr(x, "value", None) in names for x in parts_compared)), file


def test_a_class_name_means_one_thing():
    trees = (ast.parse(file.read_text("utf-8")) for file in SOURCES)
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("folder", "banned"),
    [("nnexport/runtimes", "torch"), ("nnexport/report", "torch"), ("models", "nnexport")],
)
def test_what_a_folder_may_not_import(folder, banned):
    names = {name.split(".")[0] for file in (ROOT / folder).rglob("*.py") for name in imported(file)}
    assert names and banned not in names


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in SOURCES}
    assert set(listed) == found | {"nnexport.models"}
