"""The settings with which transformers generates, as transformers itself works them out."""

import copy
from typing import Any


def effective_settings(model: Any) -> Any:
    """The model's `GenerationConfig` over the library's defaults; None unless transformers generates with it.

    The default length of 20 tokens is left out: transformers warns against it, and nnexport has its own.
    """
    own = getattr(model, "generation_config", None)
    if own is None or not hasattr(model, "_prepare_generation_config"):
        return None
    settings, _ = model._prepare_generation_config(type(own)())
    settings.max_length = own.max_length
    if hasattr(model, "_retrieve_init_tokens") and getattr(settings, "forced_decoder_ids", None) is None:
        settings.forced_decoder_ids = getattr(model.config, "forced_decoder_ids", None)  # as that method does
    return settings


def effective_tokens(model: Any, settings: Any) -> dict[str, Any]:
    """The ids that begin an answer after an encoder, and those that end one."""
    settings = copy.deepcopy(settings)
    if model.config.is_encoder_decoder and settings.decoder_start_token_id is settings.bos_token_id is None:
        return {"eos_token_id": settings.eos_token_id}  # transformers would refuse; the samples may tell
    model._prepare_special_tokens(settings, device="cpu")
    tensors = {
        "decoder_start_token_id": settings._decoder_start_token_tensor,
        "eos_token_id": settings._eos_token_tensor,
    }
    return {name: x.tolist() for name, x in tensors.items() if x is not None}
