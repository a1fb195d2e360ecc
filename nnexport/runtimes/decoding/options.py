"""How to decode: the model's `generation_config.json`, under the arguments of one call."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nnexport.errors import InputError
from nnexport.loading.raw.processors import read_settings
from nnexport.progress import ShownWarning

CONFIG_FILE = "generation_config.json"

# What transformers can do and we cannot, each with the value at which it does nothing.
LACKING: dict[str, Any] = {
    **dict.fromkeys(("constraints", "dola_layers", "exponential_decay_length_penalty", "force_words_ids")),
    **dict.fromkeys(("max_time", "stop_strings", "watermarking_config"), None),
    **dict.fromkeys(("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"), None),
    **dict.fromkeys(("condition_on_prev_tokens", "diversity_penalty", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("guidance_scale", "num_beam_groups", "num_return_sequences"), 1),
}
LACKING_IN_SAMPLING: dict[str, Any] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


def _listed(value: Any) -> Any:
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]


Ids = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_listed)]


def _count(default: int | None = 0, least: int = 0) -> Any:
    return Field(default, ge=least, le=1 << 31, description=f"a whole number from {least} up")


def _factor() -> Any:
    return Field(1.0, gt=0, description="a number above 0")


def _ids() -> Any:
    return Field([], description="token ids, such as (2,)")


class Options(BaseModel):
    """The names and meanings are those of transformers, but for `stop` and `seed`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    stop: Ids = _ids()
    pad_token_id: int | None = Field(None, description="a token id")
    bos_token_id: int | None = Field(None, description="a token id")
    decoder_start_token_id: int | None = Field(None, description="a token id")
    use_cache: bool = True  # it changes no answer
    max_new_tokens: int | None = _count(None)
    count_is_asked: bool = False  # the call gave `max_new_tokens`, so the context has to hold that many
    max_length: int | None = _count(None, 1)
    min_new_tokens: int | None = _count(None)
    min_length: int = _count()

    repetition_penalty: float = _factor()
    encoder_repetition_penalty: float = _factor()
    no_repeat_ngram_size: int = _count()
    encoder_no_repeat_ngram_size: int = _count()
    bad_words_ids: list[Ids] = Field([], description="lists of token ids")
    sequence_bias: list[tuple[Ids, float]] = Field([], description="pairs of token ids and a bias")
    suppress_tokens: Ids = _ids()
    begin_suppress_tokens: Ids = _ids()
    forced_bos_token_id: Ids = _ids()
    forced_eos_token_id: Ids = _ids()
    renormalize_logits: bool = False

    do_sample: bool = False
    temperature: float = Field(1.0, ge=0, description="a number from 0 up")
    top_k: int = _count()
    top_p: float = Field(1.0, gt=0, le=1, description="a number above 0, up to 1")
    min_p: float = Field(0.0, ge=0, le=1, description="a number from 0 to 1")
    seed: int | None = Field(None, ge=0, description="a whole number from 0 up")

    num_beams: int = _count(1, 1)
    length_penalty: float = Field(1.0, description="a number")
    early_stopping: bool | Literal["never"] = Field(False, description="True, False or 'never'")
    prompt_lookup_num_tokens: int = _count(7)

    language: str | None = Field(None, description="a language, such as 'fr'")
    task: str | None = Field(None, description="'transcribe' or 'translate'")
    return_timestamps: bool = False


NAMES = {"eos_token_id", *Options.model_fields, *LACKING, *LACKING_IN_SAMPLING} - {"count_is_asked"}


def make_options(config: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    """An argument of None switches a setting off. Only an argument turns sampling on."""
    if "eos_token_id" in given:
        given = {"stop": given["eos_token_id"], **given}
    samples = bool(given.get("do_sample", given.get("temperature")))
    if config.get("do_sample") and not given.keys() & {"do_sample", "temperature"}:
        warnings.warn(
            f"The model's {CONFIG_FILE} asks for sampling, and decoding is greedy here. To sample, give a "
            "temperature. A temperature of 0 keeps it greedy, without this message.",
            ShownWarning,
            stacklevel=4,
        )
    overridden = {"max_new_tokens": None} if "max_length" in given else {}
    settings = {name: x for name, x in {**config, **overridden, **given}.items() if x is not None}
    samples &= settings.get("temperature") != 0
    for name in lacking(settings, samples):
        origin = "The call" if name in given else f"The model's {CONFIG_FILE}"
        raise InputError(
            f"{origin} sets {name}, which nnexport cannot apply. To decode without it, pass {name}=None, or "
            f"remove it from the result's {CONFIG_FILE}."
        )
    if samples and given.get("num_beams") not in (None, 1):
        raise InputError("Beam search cannot sample. Give either beams or a temperature.")
    derived = {"do_sample": samples, "count_is_asked": "max_new_tokens" in given}
    try:
        return Options.model_validate(settings | derived | ({"num_beams": 1} if samples else {}))
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = Options.model_fields[name].description or "True or False"
        place = "" if name in given else f" in {CONFIG_FILE}"
        raise InputError(f"{name}{place} takes {wanted}, not {settings[name]!r}.") from error


def stop_tokens(config: Mapping[str, Any], stored: list[int]) -> list[int]:
    """Those of the configuration, or else the report's."""
    if (tokens := config.get("eos_token_id", stored)) is None:
        return []
    if not all(isinstance(token, int) for token in _listed(tokens)):
        raise InputError(f"eos_token_id in {CONFIG_FILE} takes a token id or a list of them, not {tokens!r}.")
    return _listed(tokens)


def unapplied_settings(folder: Path) -> list[str]:
    """Notes on where decoding with this result departs from the model's configuration."""
    config = read_settings(folder / CONFIG_FILE)
    notes = [
        f"{CONFIG_FILE} sets {name}, which nnexport cannot apply: pass {name}=None."
        for name in lacking(config)
    ]
    greedy = f"{CONFIG_FILE} asks for sampling. Decoding is greedy unless you give a temperature."
    return notes + [greedy] * bool(config.get("do_sample"))


def lacking(settings: Mapping[str, Any], samples: bool = False) -> list[str]:
    neutral = LACKING | (LACKING_IN_SAMPLING if samples else {})
    return [name for name, value in neutral.items() if settings.get(name) not in (None, value, [])]
