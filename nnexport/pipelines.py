"""`nnexport.pipeline`: transformers' own pipeline, with the result in place of the model's layers."""

from pathlib import Path
from typing import Any

import torch

from nnexport.errors import InputError
from nnexport.loading.messages import explained, listed, shown
from nnexport.loading.raw.media import library
from nnexport.runtimes.session import Session, load, refuse_decoder


def pipeline(
    folder: str | Path,
    task: str | None = None,
    *,
    threads: int | None = None,
    provider: str | None = None,
    **options: Any,
) -> Any:
    """`task` follows from the model's class, unless it is given. `options` go to `transformers.pipeline`."""
    session, transformers = load(folder, threads=threads, provider=provider), library("transformers", "hf")
    refuse_decoder(folder, session.report)
    own, name = session.predictor.own, (session.predictor.config.get("architectures") or [""])[0]
    kind: Any = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"{folder} was not made from a model of transformers, so it has no pipeline. Use "
            "nnexport.load(folder).predict(items)."
        )
    with explained(f"Cannot make a pipeline of {folder}", "Check the task, and that the folder is complete."):
        model = _without_layers(transformers, kind, session)
        parts = (
            {"feature_extractor" if own.sample_rate else "image_processor": own.processor}
            if own.media
            else {}
        )
        if own.text:
            with session.files.on_disk() as copy:
                parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
        task = task or _task(transformers, model)
        return transformers.pipeline(task, model, **{"device": "cpu"} | parts | options)


def _without_layers(transformers: Any, kind: Any, session: Session) -> Any:
    """An instance of the model's own class, which pipelines ask about, whose `forward` runs the result."""
    model = kind.__new__(kind)
    config = kind.config_class.from_dict(session.predictor.config, attn_implementation="eager")
    transformers.PreTrainedModel.__init__(model, config)
    model.anchor = torch.nn.Parameter(torch.zeros(1), False)  # it gives the model its device and dtype
    if settings := session.files.settings("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_dict(settings | {"use_cache": False})

    def forward(*positional: Any, **named: Any) -> Any:
        if named.get("past_key_values") is not None:
            raise InputError("The result has no cache, so it needs whole sequences. Pass use_cache=False.")
        given = dict(zip([model.main_input_name], positional, strict=False)) | named
        arrays = {name: x.numpy() for name, x in given.items() if torch.is_tensor(x)}
        session.predictor.check_left_out(arrays)
        outputs = session(
            **{x.name: arrays[x.name].astype(x.dtype) for x in session.inputs if x.name in arrays}
        )
        return transformers.utils.ModelOutput({name: torch.from_numpy(y) for name, y in outputs.items()})

    model.forward = forward
    return model.eval()


def _task(transformers: Any, model: Any) -> str:
    """The first task for whose kind of model transformers lists this class. A bare encoder comes last."""
    tasks = transformers.pipelines.SUPPORTED_TASKS

    def lists(auto: Any) -> bool:
        found = auto._model_mapping.get(type(model.config), ())
        return type(model) in (found if isinstance(found, tuple) else [found])

    for task, entry in tasks.items():
        if any(auto is not transformers.AutoModel and lists(auto) for auto in entry["pt"]):
            return task
    if lists(transformers.AutoModel) or lists(transformers.AutoModelForTextEncoding):
        return "image-feature-extraction" if model.main_input_name == "pixel_values" else "feature-extraction"
    raise InputError(
        f"transformers lists no task for {shown(type(model).__name__)}. Name one: {listed(tasks, 30)}."
    )
