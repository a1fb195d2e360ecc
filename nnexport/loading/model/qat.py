"""Models that torch.ao has prepared for quantization, with observers and simulated rounding."""

from torch import jit, nn

from nnexport.errors import InputError
from nnexport.loading.messages import shown

_PACKAGE = "torch.ao.quantization."
_WITHOUT_ROUNDING = "`model.apply(torch.ao.quantization.disable_fake_quant)`"
CHECKPOINT_REMEDY = (
    "The file was saved during quantization-aware training. Make --code name a function that builds the "
    f"model as it was then, with `prepare_qat`, and save its weights again after {_WITHOUT_ROUNDING}."
)


def only_observes(module: nn.Module) -> bool:
    """An observer, or a `FakeQuantize` that is switched off. Both return their input."""
    return _is_inserted(module) and not _rounds(module)


def refuse_rounding(module: nn.Module, path: str) -> None:
    """Its roundings would be exported as float arithmetic, which makes the result slower than fp32."""
    if _is_inserted(module) and _rounds(module):
        raise InputError(
            f"The model is prepared for quantization-aware training: {shown(path)} simulates rounding. "
            "nnexport chooses its own int8 scales, so give it the float model with the same weights: "
            f"call {_WITHOUT_ROUNDING} first, and save it again if it is a file."
        )


def is_observers_key(key: str) -> bool:
    return not {"activation_post_process", "weight_fake_quant"}.isdisjoint(key.split("."))


def _is_inserted(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own is ordinary code."""
    if isinstance(module, jit.ScriptModule) or not hasattr(module, "calculate_qparams"):
        return False
    return type(module).forward.__module__.startswith(_PACKAGE)


def _rounds(module: nn.Module) -> bool:
    return bool(getattr(module, "fake_quant_enabled", False))
