"""What `--keep-float` covers."""

from collections.abc import Sequence

from nnexport.export.exporter import Exported
from nnexport.graph.layers import Call, lineage, matches


def kept_float(exported: Exported, owners: Sequence[Call], patterns: Sequence[str]) -> str | None:
    """A pattern keeps a module in float together with everything inside it, and whatever is fused with it."""
    names = set()
    for owner in owners:
        call: Call | None = owner
        while call is not None and call in exported.layers:
            names.update(lineage(call.name))
            call = exported.layers[call].parent
    matching = (pattern for pattern in patterns if any(matches(name, pattern) for name in names))
    return next((f"kept in float by --keep-float {pattern}" for pattern in matching), None)
