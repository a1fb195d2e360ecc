"""Hugging Face folders and hub names, built from transformers' own classes and never from remote code."""

import copy
import importlib.util
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nnexport.errors import InputError, first_line
from nnexport.loading.messages import explained, listed, shown
from nnexport.loading.model.generation_settings import effective_settings
from nnexport.loading.model.hub import Repository, open_repository
from nnexport.loading.model.source import MissingWeights, Source, mark_missing
from nnexport.loading.raw.processors import NO_LIMIT, read_settings
from nnexport.paths import checked_path, files_in, unchanged
from nnexport.tensors import TensorSpec

_MODEL_FILE = re.compile(r"config\.json|.*model.*\.(safetensors|bin)(\.index\.json)?")


def load_pretrained(name: str) -> Source:
    is_folder = Path(name).is_dir()
    if is_folder and not any(
        checked_path("the model", Path(name, x)).is_file() for x in ("config.json", "modules.json")
    ):
        raise InputError(
            f"{name} is a folder without a Hugging Face config.json. Give the model file itself."
        )
    if importlib.util.find_spec("transformers") is None:
        what = "is a Hugging Face folder" if is_folder else "is not a file, and may be a Hugging Face name"
        raise InputError(
            f"{name} {what}. To open those, add nnexport's hf extra: pip install 'transformers>=5.27,<6'"
        )
    repository = open_repository(name)
    import transformers  # slow, so only now

    files = [file for file in files_in(name) if _MODEL_FILE.fullmatch(file.name)]
    remedy = "Check that its files are complete."
    with (
        _quiet(transformers),
        explained(f"Cannot load {name}", remedy),
        unchanged(*files),
        _not_onnx(repository),
    ):
        stack = _sentence_stack(repository)
        place = {"revision": repository.commit, "subfolder": stack.subfolder if stack else ""}
        settings, _ = transformers.PreTrainedConfig.get_config_dict(repository.name, **place)
        model_class = _model_class(transformers, settings, name, headless=bool(stack and stack.embeds))
        model, info = model_class.from_pretrained(
            repository.name,
            **place,
            config=model_class.config_class.from_dict(_for_export(settings)),
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            disable_mmap=True,
            ignore_mismatched_sizes=True,  # to report them ourselves, below
            output_loading_info=True,
        )
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()  # a .bin file is mapped even so, and may be saved again
    problem, mismatch = (
        f"{name} has no fitting weights for",
        "Check that config.json belongs to these weights.",
    )
    if misfits := sorted(entry[0] for entry in info["mismatched_keys"]):
        raise InputError(f"{problem} {listed(misfits, 4)}, which {model_class.__name__} needs. {mismatch}")
    absent = sorted(info["missing_keys"])
    if stack and stack.embeds and absent and all(key.startswith("pooler.") for key in absent):
        model.pooler, absent = None, []  # a model with a head has none, and the embedding needs none
    if absent:
        mark_missing(model, MissingWeights(absent, problem, mismatch))
    notes = [f"Loaded as {model_class.__name__}."]
    if unused := sorted(info["unexpected_keys"]):
        notes.append(f"Left out what is not part of the model: {listed(unused, 4)}.")
    if stack:
        with explained(f"Cannot load the sentence-transformers layers of {name}", remedy):
            notes += stack.attach(model, partial(_tokenizer, transformers, repository, model, stack))
    return Source(model, repository.title, notes=notes, repository=repository)


@contextmanager
def _not_onnx(repository: Repository) -> Iterator[None]:
    """Say so if loading finds no weights because the repository holds only an export."""
    try:
        yield
    except OSError as error:
        files = [Path(file) for file in repository.file_names()]
        has_weights = any(_MODEL_FILE.fullmatch(x.name) and x.name != "config.json" for x in files)
        if has_weights or not any(x.suffix == ".onnx" for x in files):
            raise
        raise InputError(
            f"{repository.name} holds only ONNX files, and no PyTorch weights. Give the original model."
        ) from error


def _sentence_stack(repository: Repository) -> Any:
    """None unless sentence-transformers saved the model."""
    if not (listing := repository.file("modules.json")):
        return None
    from nnexport.loading.model.sentences import SentenceStack

    return SentenceStack(listing, repository.file)


def save_processors(source: Source, folder: Path, needed: bool) -> list[str]:
    """Write the model's configuration, tokenizer and processor under their usual names; returns notes.

    A module that was built in Python names its origin too. The hub is asked only if its files are `needed`.
    """
    model: Any = source.module
    if not is_pretrained(model):
        return []
    import transformers

    repository, notes = source.repository or Repository(model.name_or_path), []
    reachable = repository.name and (source.repository or needed or repository.is_folder)
    with _quiet(transformers):
        config = copy.deepcopy(model.config)
        config.architectures = [
            next(x.__name__ for x in type(model).__mro__ if hasattr(transformers, x.__name__))
        ]
        config.to_json_file(folder / "config.json")
        if generation := effective_settings(model) or getattr(model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")
        if stack := source.repository and _sentence_stack(repository):
            stack.save(folder)
        place = f"{stack.subfolder}/" if stack and stack.subfolder else ""
        for what, markers, load in _PROCESSORS if reachable else ():
            try:
                if any(repository.file(place + marker) for marker in markers):
                    load(transformers, repository, model, stack).save_pretrained(folder)
            except Exception as error:  # the model can be exported without it
                notes.append(f"Left out the {what}, which does not load: {first_line(error, 160)}")
    return notes


def _tokenizer(transformers: Any, repository: Repository, model: Any, stack: Any) -> Any:
    """Set up so that its saved files alone cut and pad a text as the model needs."""
    from tokenizers import normalizers

    options = {"subfolder": stack.subfolder, **stack.tokenizer_options} if stack else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        repository.name, revision=repository.commit, trust_remote_code=False, **options
    )
    limits = [tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None)]
    if table := getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None):
        first = getattr(table, "padding_idx", None)  # RoBERTa counts its positions from after the padding
        limits.append(None if first is None else table.num_embeddings - first - 1)
    tokenizer.model_max_length = longest = min(limit for limit in limits if limit and limit > 0)
    for option in ("model_max_length", "model_input_names", "padding_side", "truncation_side"):
        tokenizer.init_kwargs[option] = getattr(tokenizer, option)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        if stack and stack.lower_case:
            backend.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            )
        # A call leaves its truncation and padding in the tokenizer, and saving keeps them.
        tokenizer(["a"], truncation=longest < NO_LIMIT, padding=tokenizer.pad_token is not None)
    return tokenizer


def _processor(transformers: Any, repository: Repository, _model: Any, _stack: Any) -> Any:
    files = ("preprocessor_config.json", "processor_config.json")
    own, joint = (read_settings(repository.file(file)) for file in files)
    is_audio = "sampling_rate" in own or "feature_extractor" in joint or "audio_processor" in joint
    loader = transformers.AutoFeatureExtractor if is_audio else transformers.AutoImageProcessor
    return loader.from_pretrained(repository.name, revision=repository.commit, trust_remote_code=False)


_PROCESSORS = (
    ("tokenizer", ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"), _tokenizer),
    ("processor", ("preprocessor_config.json", "processor_config.json"), _processor),
)


def class_names(model: Any) -> list[str] | None:
    """The names of a transformers classifier's classes, unless they are its placeholders."""
    names = getattr(model.config, "id2label", None) if is_pretrained(model) else None
    if not names or set(names) != set(range(len(names))) or names[0] == "LABEL_0":
        return None
    return [str(names[n]) for n in range(len(names))]


def adapt(model: torch.nn.Module) -> list[TensorSpec] | None:
    """If this is a transformers model, turn off its key-value cache and return its likely inputs."""
    for module in model.modules():
        if is_pretrained(module) and getattr(module.config, "use_cache", False):
            module.config.use_cache = False  # type: ignore[union-attr]
    return _likely_inputs(model) if is_pretrained(model) else None


def is_pretrained(module: torch.nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def _likely_inputs(model: Any) -> list[TensorSpec] | None:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    specs = []
    if main == "input_ids":
        names = [name for name in ("input_ids", "attention_mask") if name in accepted]
        if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 0) > 1:
            names.append("token_type_ids")  # they tell the two texts of a pair apart
        specs += [TensorSpec(name, ("batch", "sequence"), "int64") for name in names]
    if main == "pixel_values" or ("pixel_values" in accepted and hasattr(config, "vision_config")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", None) or 224
        frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
        sides = (size, size) if isinstance(size, int) else tuple(size)
        shape = ("batch", *frames, getattr(vision, "num_channels", 3), *sides)
        specs.append(TensorSpec("pixel_values", shape, "float32"))
    if main == "input_values":
        spectrogram = hasattr(config, "num_mel_bins")
        shape = ("batch", config.max_length, config.num_mel_bins) if spectrogram else ("batch", 16000)
        specs.append(TensorSpec(main, shape, "float32"))
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        specs.append(
            TensorSpec(main, ("batch", config.num_mel_bins, 2 * config.max_source_positions), "float32")
        )
    if specs and getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        specs.append(TensorSpec("decoder_input_ids", ("batch", "target"), "int64"))
    return specs or None


def _model_class(transformers: Any, settings: dict[str, Any], name: str, headless: bool) -> Any:
    """sentence-transformers takes the `headless` encoder of a model's type, whichever class is named."""
    if settings.get("quantization_config"):
        raise InputError(f"{name} is already quantized. Give the float model.")
    if headless and "auto_map" not in settings and settings.get("model_type") in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[settings["model_type"]]
        base = (
            transformers.MODEL_FOR_TEXT_ENCODING_MAPPING.get(kind, None) or transformers.MODEL_MAPPING[kind]
        )
        if inspect.isclass(base):
            settings["architectures"] = [base.__name__]
    if not settings.get("architectures"):
        raise InputError(
            f'The config.json of {name} names no class. Add one, as "architectures": ["BertModel"].'
        )
    class_name = settings["architectures"][0]
    found = getattr(transformers, class_name, None)
    model_type = getattr(getattr(found, "config_class", None), "model_type", None)
    if "auto_map" in settings and settings.get("model_type") != model_type:
        found = None  # its own code, under a name that transformers uses for something else
    if not (inspect.isclass(found) and issubclass(found, transformers.PreTrainedModel)):
        raise InputError(
            f"{name} needs the class {shown(class_name)}, which transformers {transformers.__version__} "
            "lacks, and a repository's own code is never run. Upgrade transformers, or load the model in "
            "Python and pass it to nnexport.optimize."
        )
    return found


def _for_export(settings: Any) -> Any:
    """Drop the choice of attention or expert kernels, which can name a repository to download and import."""
    if not isinstance(settings, dict):
        return settings
    return {key: _for_export(value) for key, value in settings.items() if "_implementation" not in str(key)}


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Silence transformers' loading report: what matters in it becomes our own error or note."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
