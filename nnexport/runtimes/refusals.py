"""How a file says that it refuses an input: a size by the name of the node that fails, an id by its value."""

import re
from collections.abc import Sequence

NEGATIVE_ID = -(2**31)  # what a negative id becomes: outside every table, and exact in int32 and float32


def check_name(kind: str, input_name: str, conditions: Sequence[str]) -> str:
    return f"{kind} check of {input_name}: the model was captured only for [[{' and '.join(conditions)}]]"


def refused_conditions(error: BaseException | None) -> str | None:
    """The conditions, if `error` or its cause comes from a file's size check."""
    if error is None:
        return None
    found = re.search(r"the model was captured only for \[\[(.+?)\]\]", str(error))
    return found[1] if found else refused_conditions(error.__cause__)
