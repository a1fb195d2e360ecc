"""Two operations that compute nothing, and carry layer identity through torch's tracers."""

import torch


@torch.library.custom_op("nnexport::event", mutates_args=())
def event(x: torch.Tensor, number: int) -> None:
    """Leaves a trace of a module hook in the captured graph. It only reads `x`, so aliasing is as it was."""


@event.register_fake
def _(x: torch.Tensor, number: int) -> None:
    return None


EVENT = torch.ops.nnexport.event.default
torch.fx.node.has_side_effect(EVENT)


@torch.library.custom_op("nnexport::mark", mutates_args=())
def mark(x: torch.Tensor, number: int) -> torch.Tensor:
    """The identity, in a form that the ONNX exporter cannot remove or see through."""
    return x.clone()


@mark.register_fake
def _(x: torch.Tensor, number: int) -> torch.Tensor:
    return torch.empty_like(x)


MARK = torch.ops.nnexport.mark.default
