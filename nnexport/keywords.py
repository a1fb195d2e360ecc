"""Messages name options as flags. A caller from Python reads them as keyword arguments.

A message also quotes paths, names and the errors of the user's own code, and any of those may hold a word
such as --data. So a flag is respelled only inside a phrase that is written in this package's source.
"""

import ast
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path

FROM_PYTHON = ContextVar("from_python", default=True)  # the command line says otherwise

_SWITCHES = ("--chat", "--generate", "--no-cache", "--prune", "--trust-pickle", "--zero-padding")
_NUMBERS = ("--max-drift", "--max-kl", "--max-loss", "--threads")
_LISTS = ("--keep-float", "--skip")
_ONLY_FLAGS = ("--batch", "--json", "--seconds")  # what they belong to has no function in Python

_HOLE = "\0"  # stands for a field of an f-string or of `format`
# A field, a placeholder in capitals, a name such as fp16 or tune_speed, or one of the choices that are words.
_VALUE = (
    rf"{_HOLE}(?:={_HOLE})?|[A-Z][A-Z,]+(?:\.[a-z]+(?::NAME)?)?|[a-z]+(?:\d+|_[a-z]+)"
    "|auc|cpu|detect|off|openvino|perplexity|(?:torch-)?tensorrt"
)
# What stands in backticks is a command, and stays one.
_MENTION = re.compile(rf"`[^`]*`|(?<![^\s(])(--[a-z]+(?:-[a-z]+)*|-o)(?![\w=-])(?: ({_VALUE})(?![\w-]))?")


def option(flag: str) -> str:
    """For a message that is handed its flag."""
    return _keyword(flag) if FROM_PYTHON.get() and flag.startswith("-") else flag


def arguments(flags: Sequence[str], from_python: bool | None = None) -> str:
    """Flags, each with its value, as the reader can paste them."""
    if not (FROM_PYTHON.get() if from_python is None else from_python):
        return shlex.join(flags)
    given: dict[str, list[str]] = {}
    for flag, value in zip(flags[::2], flags[1::2], strict=True):
        given.setdefault(flag, []).append(value)
    return ", ".join(_keyword(flag, *values) for flag, values in given.items())


def respelled(message: str) -> str:
    """As whoever called us reads it."""
    if not (FROM_PYTHON.get() and re.search(r"(?<![^\s(])(--[a-z]|-o\b)", message)):
        return message
    changes = {}
    for phrase in _phrases():
        for found in phrase.finditer(message):
            for group in range(1, phrase.groups, 2):
                flag, value = found.group(group, group + 1)
                keyword = _keyword(flag, value[1:]) if value else _keyword(flag)
                changes[found.start(group)] = found.end(group + 1), keyword
    for start, (end, keyword) in sorted(changes.items(), reverse=True):
        message = message[:start] + keyword + message[end:]
    return message


def _keyword(flag: str, *values: str) -> str:
    name = "out" if flag == "-o" else flag[2:].replace("-", "_")
    if flag in _SWITCHES:
        return f"{name}=True"
    if not values:
        return f"`{name}=`"
    if (flag in _NUMBERS and values != ("off",)) or values == ("JSON",):
        return f"{name}={values[-1]}"
    return f"{name}={json.dumps(values if flag in _LISTS or values[1:] else values[0], ensure_ascii=False)}"


@cache
def _phrases() -> list[re.Pattern[str]]:
    """A pattern for each string of ours that has flags among other words, with two groups for each flag."""
    files = (x for x in Path(__file__).parent.rglob("*.py") if x.name not in ("cli.py", "keywords.py"))
    sources = (file.read_text("utf-8") for file in files)
    texts = {text for x in sources if re.search(r"--[a-z]| -o\b", x) for text in _strings(ast.parse(x))}
    return [pattern for pattern in map(_pattern, sorted(texts)) if pattern]


def _strings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.JoinedStr):
        yield "".join(str(x.value) if isinstance(x, ast.Constant) else _HOLE for x in node.values)
    elif isinstance(node, ast.Constant):
        yield from [re.sub(r"\{[\w:.,]*\}", _HOLE, node.value)] if isinstance(node.value, str) else []
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # no docstrings
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


def _pattern(text: str) -> re.Pattern[str] | None:
    mentions = [x for x in _MENTION.finditer(text) if x[1] and x[1] not in _ONLY_FLAGS]
    if not mentions or not re.search("[A-Za-z]{2}", _MENTION.sub("", text)):
        return None

    def literal(part: str, field: str = "(?s:.*?)") -> str:
        return field.join(map(re.escape, part.split(_HOLE)))

    pattern, done = "", len(text) - len(text.lstrip(_HOLE))
    for mention in mentions:
        value = f" {mention[2]}" if mention[2] and mention[1] not in _SWITCHES else ""
        field = r"\S+" if mention.end() == len(text) else "(?:(?! --).)+?"
        pattern += f"{literal(text[done : mention.start()])}({mention[1]})({literal(value, field)})"
        pattern += r"(?=[.,:;)]*(?:\s|$))" * bool(value)  # the point in 1.19 does not end the value
        done = mention.end(1) + len(value)
    return re.compile(pattern + literal(text[done:]))
