"""Hand-built reports."""

import numpy as np

from nnexport.results import records
from nnexport.results.records import (
    Check,
    Choice,
    Data,
    Figure,
    Histogram,
    Input,
    Layer,
    Machine,
    Output,
    Pass,
    Report,
    Search,
    Settings,
    Size,
    Speed,
    TradeOff,
)

HOSTILE_NAMES = [
    "<img src=x onerror=document.title='hacked'>",
    "</script><script>document.title='hacked'</script>",
    "<!--<script>",
    "[bold red]loud[/] [/oops] :smile:",
    "{{ 7 * 7 }} $(echo hi) 'a' \"b\" *?",
    "\x1b[2Jcleared\nline\u202e",
    "__proto__",
    "\u5c64 \u00e9",
]


def measured(name, local_error, error=0.05, **fields):
    fields = {"type": "Linear", "precision": "int8"} | fields
    return Layer(name=name, status="measured", local_error=local_error, error=error, **fields)


def scores(error=0.042, kl=0.011, name="logits"):
    return Output(
        name=name,
        error=error,
        max_abs=0.61,
        cosine=0.9991,
        kl=kl,
        top1_agreement=0.984,
        class_axis=1,
        scores_reason="a final Linear layer makes it",
    )


def resnet_layers(stages=4, blocks=3):
    """Children before their containers, as in a real report. `layer2.1.bn2` is the worst."""
    random = np.random.default_rng(0)
    layers, squared = [], 0.0

    def add(name, local, **fields):
        nonlocal squared
        squared = 0.97 * squared + local**2
        layers.append(measured(name, local, squared**0.5, **fields))

    for stage in range(1, stages + 1):
        for block in range(blocks):
            path = f"layer{stage}.{block}"
            for index in (1, 2):
                norm = f"{path}.bn{index}"
                conv = {"name": f"{path}.conv{index}", "type": "Conv2d", "precision": "int8"}
                layers.append(Layer(**conv, status="absorbed", into=norm))
                local = 0.06 if norm == "layer2.1.bn2" else random.uniform(0.002, 0.02)
                add(norm, local, type="BatchNorm2d", lowering="static", **_details(random, local))
                add(f"{path}.relu", 0.0, type="ReLU", call=index - 1)
            add(path, 0.001, type="BasicBlock")
        add(f"layer{stage}", 0.0, type="Sequential")
    steps = list(0.01 * np.sqrt(np.arange(1, 65)) * random.uniform(0.9, 1.1, 64))
    add("rnn", 0.004, type="LSTM", lowering="dynamic", step_error=steps)
    layers.append(Layer(name="check", type="Assert", status="unmeasured", reason="it returns no tensor"))
    add("fc", 0.0, precision="fp32", precision_reason="kept in float to meet the budget")
    add("", 0.0, type="ResNet", precision="fp32")
    return layers


def _details(random, local):
    if local < 0.0192:
        return {}
    values = random.normal(size=4000)
    bins = np.linspace(-4, 4, 41)
    counts = [np.histogram(v, bins)[0].tolist() for v in (values, np.clip(values, -2.1, 2.1))]
    return {
        "histogram": Histogram(low=-4, high=4, reference=counts[0], result=counts[1]),
        "channel_error": list(local * random.lognormal(0, 0.5, 64)),
    }


def make_report(**changes):
    layers = changes.pop("layers", None)
    layers = resnet_layers() if layers is None else layers
    folds = [
        Pass(name="fold_batchnorm", layers=[layer.name, layer.into], applied=True, reason="folded")
        for layer in layers
        if layer.into
    ]
    fields = {
        "model": "checkpoints/resnet.pt",
        "ok": True,
        "precision": "int8",
        "settings": Settings(threads=2),
        "machine": Machine(cpu="Example CPU", vnni=True, versions={"onnxruntime": "1.32.0"}),
        "data": Data(synthetic=False, total=256, calibration=128, search=64, held_out=64, layers=16),
        "speed": Speed(fp32_ms=24.1, result_ms=12.0, speedup=2.01, shapes={"x": [1, 3, 224, 224]}),
        "size": Size(fp32_bytes=102_000_000, result_bytes=26_000_000),
        "inputs": [
            Input(
                name="x",
                shape=["batch", 3, 224, 224],
                dtype="float32",
                fixed={2: "fc needs it", 3: "fc needs it"},
            )
        ],
        "outputs": [scores()],
        "layers": layers,
        "passes": [
            *folds,
            Pass(name="fold_batchnorm", layers=["stem"], applied=False, reason="its output is read twice"),
            Pass(name="quantize", layers=["rnn"], applied=True, reason="dynamic int8"),
        ],
        "checks": [Check(name="second batch size", passed=True, detail="batch 3 agrees with batch 1")],
    }
    return Report(**fields | changes)


NAMES = "#layers tbody .name"
LAYERS = [
    Layer(name="body.0.conv", type="Conv2d", status="absorbed", into="body.0.bn"),
    measured("body.0.bn", 0.02, type="BatchNorm2d"),
    measured("body.0", 2e-7, type="Block"),
    measured("body.10", 0.3),
    measured("body2", None),
    Layer(name="check", type="Assert", status="unmeasured", reason="it returns no tensor"),
]


SEARCH = Search(
    choices=[
        Choice(layers=["body.0.conv", "body.0.bn"], drift_share=0.19, time_share=0.1, time_added=0.1),
        Choice(layers=["body.10"], drift_share=0.56, time_share=0.4, time_added=0.4),
    ],
    trials=[
        TradeOff(time_saved=1.25, time=0.75, budget_used=2, measured=True, limits={"max_drift": 0.33}),
        TradeOff(time_saved=1, time=1, budget_used=0.5, measured=True, chosen=True),
        TradeOff(time_saved=0.5, time=1.5, budget_used=0.2, measured=True, limits={"max_drift": 0.033}),
        TradeOff(time_saved=0, time=2, budget_used=0),
    ],
)


def box(name):
    return f"#layers input[aria-label='Keep {name} in float']"


def with_parts(output, **values):
    parts = [
        Figure(part=x.replace("_", " "), metric="error", value=y, high=1.5 * y, limit=0.1)
        for x, y in values.items()
    ]
    return output.model_copy(update={"parts": parts})


def answers(text="Paris"):
    pair = records.AnswerPair(
        item="a.wav", prompt=text, shared="It is ", reference=text, result="Lyon", gap=0.05
    )
    return records.Answers(prompts=16, tokens=32, equal=12, usual_gap=0.01, largest_gap=0.05, examples=[pair])


def decoder_report():
    task = records.TaskScore(
        metric="perplexity", reference=30980, result=30990, samples=9, loss=0, low=0, high=1
    )
    generation = records.Generation(tokens="input_ids", context=99, vocabulary=9)
    return make_report(task=task, generation=generation, answers=answers(), layers=LAYERS)
