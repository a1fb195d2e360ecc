"""Versions of ONNX Runtime, as (major, minor)."""

import re

Version = tuple[int, ...]

OLDEST = (1, 18)  # it reads opset 20 and IR version 10


def parsed(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def spelled(version: Version) -> str:
    return ".".join(map(str, version))
