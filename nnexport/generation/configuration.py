"""What a Hugging Face model's configuration says about its tokens and its context."""

from typing import Any

from torch import nn

from nnexport.loading.model.generation_settings import effective_settings, effective_tokens

_LIMITS = ("max_position_embeddings", "max_target_positions")
_FOLLOWING_THE_LENGTH = ("dynamic", "longrope")


def special_tokens(module: nn.Module, setting: str) -> list[int]:
    """The ids that it gives for `setting`."""
    configs = [getattr(module, name, None) for name in ("generation_config", "config")]
    if setting.startswith("decoder") and not getattr(configs[1], "is_encoder_decoder", False):
        return []
    found: Any
    if settings := effective_settings(module):
        found = effective_tokens(module, settings).get(setting)
    else:
        found = next((x for config in configs if (x := getattr(config, setting, None)) is not None), [])
    return [x for x in (found if isinstance(found, list | tuple) else [found]) if isinstance(x, int)]


def stated_context(module: Any) -> int | None:
    """Rotary scaling that follows the length is constant up to the original context, so it ends there."""
    config: Any = getattr(module, "config", None)
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    rotary = getattr(config, "rope_parameters", None) or {}
    kinds = (x for x in (rotary, *rotary.values()) if isinstance(x, dict))  # or one for each kind of layer
    limits = [x.get("original_max_position_embeddings") for x in kinds if x.get("rope_type") == "longrope"]
    limits += [getattr(config, name, None) for name in _LIMITS]
    return min((n for n in limits if isinstance(n, int) and n > 0), default=None)


def fix_rotary_scaling(module: nn.Module) -> None:
    """Keep the frequencies that hold up to `stated_context`. The test for longer texts cannot be captured."""

    def fixed(kind: Any) -> Any:
        if isinstance(kind, dict):
            return {layer: fixed(own) for layer, own in kind.items()}
        return "default" if kind in _FOLLOWING_THE_LENGTH else kind

    for part in module.modules() if stated_context(module) else ():
        if (kind := getattr(part, "rope_type", None)) != fixed(kind):
            part.rope_type = fixed(kind)
            for name, frequencies in list(part.named_buffers(recurse=False)):
                if "original_" in name:  # a long text may have changed those in use
                    setattr(part, name.replace("original_", ""), frequencies.clone())
