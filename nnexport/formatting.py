"""Numbers and users' text, as every message shows them."""

import math

from rich.text import Text


def visible(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or reorder its neighbours."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: str, style: str = "") -> Text:
    """A message that may quote the user's names, safe to print."""
    return Text("\n".join(map(visible, text.split("\n"))), style=style)


def figure(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "NaN"
    if 999.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.3g}"


def share(value: float) -> str:
    """A percentage that reads 0 or 100 only when it is."""
    if 0 < value < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < value < 1 else f"{value:.1%}"


def duration(ms: float) -> str:
    if ms >= 999.5:
        return f"{ms / 1000:.2f} s"
    return f"{ms:.3g} ms"


def rate(per_second: float) -> str:
    return f"{per_second:,.{1 if per_second >= 10 else 3}f}"


def file_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
