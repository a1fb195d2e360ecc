"""Open a TorchScript file, unless torch would run a part of it in doing so.

torch.jit.load compiles the archive's source. It runs every `__setstate__`, the expressions of default
arguments and class constants, and the native code that restores a custom class.
"""

import ast
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch
from torch import nn

from nnexport import torch_private
from nnexport.errors import InputError
from nnexport.loading.messages import DAMAGED, explained, needs_trust
from nnexport.paths import reading

_FLATBUFFER = b"PTMF"  # at offset 4, it sends torch to another loader, whatever else the file is
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
# torch never writes these outside a string, and its parser may read them differently from Python's.
_AMBIGUOUS = re.compile(r"""['#\\\x00-\x09\x0b-\x1f]|"{3}""")
_ONLY_PYTHONS_KEYWORDS = re.compile(r"\b(async|await|except|finally|from|lambda|nonlocal|try|yield)\b")
_PLAIN_CALLS = ("annotate", "torch.device")


def read_script(path: Path, trusted: bool) -> nn.Module:
    """From a copy, so that what is loaded is what was checked. One in memory, torch would copy twice more."""
    with tempfile.TemporaryDirectory(prefix="nnexport-") as folder:
        copy = Path(folder, "script.pt")
        remedy = "Check its permissions, and that there is room in TMPDIR."
        with explained(f"Cannot copy {path}", remedy), reading(path) as file, copy.open("wb") as target:
            shutil.copyfileobj(file, target)
        with explained(f"Cannot read {path}", DAMAGED):
            with copy.open("rb") as file:
                _check(file, path, trusted)
            with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
                return torch.jit.load(copy, map_location="cpu")


def _check(file: IO[bytes], path: Path, trusted: bool) -> None:
    head = file.read(8)
    file.seek(0)
    archive = torch_private.archive_reader(file)
    names = archive.get_all_records()
    sources = [archive.get_record(name) for name in names if name.lower().endswith(".py")]
    pickles = [archive.get_record(name) for name in names if name.lower().endswith(".pkl")]
    if any(b"ops.quantized." in source for source in sources):
        raise InputError(f"The model in {path} is already quantized. Give the float model.")
    if not trusted and (code := next(_code_that_would_run(head, sources, pickles), None)):
        raise needs_trust(f"{path} has {code}, which would run as it opens")


def _code_that_would_run(head: bytes, sources: list[bytes], pickles: list[bytes]) -> Iterator[str]:
    if head[4:8] == _FLATBUFFER:
        yield "mobile bytecode"
    if any(b"__setstate__" in source for source in sources):
        yield "a __setstate__ method"
    if any(b"__torch__.torch.classes." in record for record in sources + pickles):
        yield "an object of a native class"
    for source in sources:
        tree = _parsed(source)
        if tree is None:
            yield "source that torch did not write"
        elif not all(map(_is_plain, _evaluated(tree))):
            yield "code in a default argument or a constant"


def _parsed(source: bytes) -> ast.AST | None:
    """The source as Python, with its strings emptied."""
    text = _STRING.sub('""', source.decode(errors="replace"))
    try:
        return None if _AMBIGUOUS.search(text) else ast.parse(_ONLY_PYTHONS_KEYWORDS.sub(r"\1_", text))
    except SyntaxError:
        return None


def _evaluated(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions other than the statements of functions: the compiler may evaluate them."""
    if isinstance(node, ast.expr):
        yield node
    elif isinstance(node, ast.FunctionDef):
        for inner in ast.walk(node):
            if isinstance(inner, ast.arguments | ast.ClassDef):
                yield from _evaluated(inner)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _evaluated(child)


def _is_plain(expression: ast.expr) -> bool:
    """A type or a literal. A stored constant may be an object, so any operation on it may call a method."""
    if isinstance(expression, ast.Tuple | ast.List):
        return all(map(_is_plain, expression.elts))
    if "CONSTANTS" in (text := ast.unparse(expression)):
        return bool(re.fullmatch(r"CONSTANTS\.c\d+", text))
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    return all(ast.unparse(call.func) in _PLAIN_CALLS for call in calls)
