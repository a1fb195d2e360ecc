"""How the ONNX exporter translates the operations that we lower ourselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx.defs import OpSchema
from onnxscript import opset20 as op
from onnxscript import values

from nnexport.export import loops
from nnexport.export.arithmetic import ARITHMETIC
from nnexport.export.editing import DOMAIN
from nnexport.export.negative_ids import one_hot
from nnexport.export.running import SCANNING
from nnexport.graph import markers
from nnexport.graph.recurrent.standard import RECURRENCE

aten = torch.ops.aten

# Standard operations that sit in our domain during clean-up, so that nothing is fused into them and
# each still computes what its torch node does.
SHIELDED = {(DOMAIN, "Conv"), (DOMAIN, "ConvTranspose")}


_KINDS = {int: OpSchema.AttrType.INT, float: OpSchema.AttrType.FLOAT, list: OpSchema.AttrType.INTS}


def ours(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """A node of our own domain, whose output has the type of its first input."""
    given = {name: value for name, value in attributes.items() if value is not None}
    optional = OpSchema.FormalParameterOption.Optional
    schema = OpSchema(
        op_type,
        DOMAIN,
        1,
        inputs=[
            OpSchema.FormalParameter(f"x{n}", f"T{n}", param_option=optional) for n in range(len(inputs))
        ],
        outputs=[OpSchema.FormalParameter("y", "T0")],
        type_constraints=[(f"T{n}", ["tensor(float)"], "") for n in range(len(inputs))],
        attributes=[OpSchema.Attribute(name, _KINDS[type(value)], "") for name, value in given.items()],
    )
    return values.Op(values.Opset(DOMAIN, 1), op_type, schema)(*inputs, **given)


def _mark(x: Any, number: int) -> Any:
    return ours("Mark", x, number=number)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if len(weight.shape) != 2:
        product = op.MatMul(input, weight)
        return product if bias is None else op.Add(product, bias)
    return ours("Linear", input, weight, bias)


def _convolution(
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    def per_axis(sizes: Sequence[int]) -> list[int]:
        return list(sizes) * (len(weight.shape) - 2 if len(sizes) == 1 else 1)

    return ours(
        "ConvTranspose" if transposed else "Conv",
        input,
        weight,
        bias,
        strides=per_axis(stride),
        pads=per_axis(padding) * 2,
        dilations=per_axis(dilation),
        group=groups,
        output_padding=per_axis(output_padding) if transposed else None,
    )


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    return ours("Attention", query, key, value, attn_mask, is_causal=int(is_causal), scale=scale)


# What the stock baseline needs too: operations of our own that capture puts into the program.
BOTH: dict[Any, Callable[..., Any]] = {RECURRENCE: loops.recurrence}

OURS = {
    **BOTH,
    **ARITHMETIC,
    **SCANNING,
    markers.MARK: _mark,
    aten.one_hot.default: one_hot,
    aten.linear.default: _linear,
    aten.convolution.default: _convolution,
    aten.scaled_dot_product_attention.default: _attention,
}
