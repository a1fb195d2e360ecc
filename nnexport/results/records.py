"""What `report.json` holds. Within a format, fields may be added (with a default) but never changed."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from nnexport.tensors import Padding, Range, TensorSpec, named_ranges

FORMAT = 1

TargetName = Literal["cpu", "openvino", "tensorrt", "torch-tensorrt"]
Precision = Literal["int4", "int8", "bf16", "fp16", "fp32"]
Metric = Literal["error", "KL", "mismatch", "gap"]
# The last operation of an output. A mixture is a sum of softmaxes, and a layer is a linear one.
# Otherwise, that it lies between 0 and 1, that it has one sign, or that a reshape hid the layer's features.
Ending = Literal[
    "softmax",
    "log_softmax",
    "mixture",
    "sigmoid",
    "layer",
    "norm",
    "integers",
    "probability",
    "one_sign",
    "reshaped",
    "other",
]


class Record(BaseModel):
    """A figure that is not finite is stored as null, so that the file stays standard JSON."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Settings(Record):
    """The options that the result was made with."""

    target: TargetName = "cpu"
    precision: Precision = "int8"
    max_drift: float = 0.10
    max_kl: float | None = 0.02
    kl_forced: bool = False  # the user gave --max-kl a number, which says that a softmax follows
    keep_float: list[str] = []
    skip: list[str] = []
    threads: int = 1
    shape_range: dict[str, Range] = {}
    task: list[str] = []  # NAME, OUTPUT=NAME, or the user's function as it was named
    max_loss: float | None = None
    metric: str | None = None  # a standard one, "off", or the user's function as it was named
    preprocess: str | None = None
    columns: list[str] = []
    label: str | None = None
    state: dict[str, str] | None = {}  # each input that is fed back, with its output; None: there is none
    output: list[str] = []
    min_runtime: str | None = None
    generate: bool = False
    prune: bool = False
    zero_padding: bool = False
    padding_value: int | None = (
        None  # with `zero_padding`, what the mask was found to hold at padded positions
    )

    @property
    def lowest_precision(self) -> Precision:
        return "fp32" if "quantize" in self.skip else self.precision


class Machine(Record):
    cpu: str
    vnni: bool
    amx: bool = False
    versions: dict[str, str]


class Origin(Record):
    """What a result was made from. The hashes are those of `loading/fingerprints.py`."""

    weights_sha256: str
    samples_sha256: str
    hub_name: str | None = None
    revision: str | None = None  # the commit that all of the hub model's files came from

    @property
    def pinned(self) -> str | None:
        return f"{self.hub_name}@{self.revision}" if self.hub_name and self.revision else None


class Data(Record):
    """How many samples served each purpose. `layers` are the first of `held_out`."""

    synthetic: bool
    total: int
    distinct: int | None = None
    sample_rate: int | None = None  # of recordings, as they were prepared
    calibration: int
    search: int
    held_out: int
    layers: int
    float_branch: float | None = None  # the share of `held_out` that left the integer convolutions


class Input(Record):
    name: str
    shape: list[int | str]
    dtype: str
    largest: float | None = None  # absolute value among real samples of a float input
    low: float | None = None  # the range of its values in those samples
    high: float | None = None
    quietest: float | None = None  # the least of those samples' largest absolute values
    missing_values: bool = False  # NaN or infinity occurs in the samples, and the model replaces it
    fixed: dict[int, str] = {}  # axis -> why it is not dynamic, where there is more to say than the weights

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, tuple(self.shape), self.dtype)


class Figure(Record):
    """One thing that the budget bounds, with its 95% interval."""

    part: str
    metric: Metric
    value: float | None
    low: float = 0.0
    high: float | None = None
    limit: float
    picked: bool = False  # in older reports: the worst of many parts, which was judged by `low`


class Output(Record):
    name: str
    dtype: str = "float32"
    error: float | None
    max_abs: float | None
    cosine: float | None
    kl: float | None = None
    top1_agreement: float | None = None
    class_axis: int | None = None  # set where the output was taken for scores
    probabilities: bool = False  # the scores are already normalized, so no softmax was applied
    logits: bool = False  # a softmax is known to follow, so only the differences between classes count
    kl_axis: int | None = None  # along which a softmax may follow, so that the limit on KL holds
    bounded: bool = False  # it comes from a sigmoid or a softmax
    scores_reason: str = ""  # why it was, or was not
    mismatch: float | None = None  # integer and boolean outputs: the share of elements that differ
    parts: list[Figure] = []  # what the verdict rests on
    worst_part: str | None = None
    tied: float = 0.0  # the share of values that follow a near tie which fell the other way


class Purpose(Record):
    """What some outputs are for, and how that is known."""

    task: str  # one of `tasks.TASKS`; or "function", "features" or "unknown"
    outputs: list[str]
    reason: str
    axis: int | None = None  # of the first output, where its classes are or would be
    ending: Ending = "other"
    activation: str | None = None  # that the model's configuration asks for
    padding: Padding | None = None  # the input or output that marks it, in the first output


class Change(Record):
    """An item whose answer is not the original's."""

    item: str
    text: str | None = None  # its beginning, if it is a text
    reference: str
    result: str


class Agreement(Record):
    """How far the answers are the original's: a share from 0 to 1, with its 95% interval."""

    task: str
    metric: str
    value: float
    low: float
    high: float
    samples: int
    outputs: list[str] = []
    summary: str = ""
    examples: list[Change] = []


class Suggestion(Record):
    """What held speed back, and the one change with which the result would be about so many times as fast."""

    cause: Literal["task", "samples", "budget"]
    speedup: float
    flags: list[str] = []
    samples: int | None = None  # how many to give
    at_most: bool = False  # too few samples measured the faster mix, so the budget may allow less


class Arithmetic(Record):
    """Shares of a call's multiplications: those in int8, and those in float by their cause.

    The rest have no int8 form, as in attention, or belong to layers that were never rounded.
    """

    int8: float = 0.0
    budget: float = 0.0
    samples: float = 0.0  # too few or too unlike to fix a range
    size: float = 0.0  # their layers are too small to gain
    timing: float = 0.0  # int8 was slower on the machine that made the result


class TaskScore(Record):
    """In percent, except for a perplexity, whose `loss` is its rise in percent."""

    metric: str
    reference: float | None
    result: float | None
    samples: int
    loss: float | None
    low: float | None  # the 95% interval of the loss
    high: float | None
    answers: int = 0
    changed: int | None = None
    mismatched: bool = False  # the labels seem not to be the model's classes


class State(Record):
    """Outputs that are fed back as inputs."""

    pairs: dict[str, str]  # from each input to its output
    steps: int  # how long the streams were on which the result was judged
    exact: bool  # the layers in the loop are not rounded: the model does not forget, or there are `rivals`
    rivals: list[str] = []  # other outputs that could as well be the state
    errors: list[float | None] = []  # of the worst output, at equal distances along those streams


class Needs(Record):
    """What it takes to load `model.onnx`."""

    onnxruntime: str
    opset: int


class Generation(Record):
    """Of a result that has a cache. The times are for one row, after a prompt of `timed_prompt` tokens."""

    tokens: str  # the input that takes the prompt
    context: int | None  # the most tokens that a sequence may have
    vocabulary: int
    last_only: bool = False  # the model scores only its last position
    start: list[int] = []  # what a decoder begins with, after an encoder
    stop: list[int] = []
    padding_token: int | None = None  # the model hides it from attention, wherever it stands
    proven_length: int = 0  # up to which the float cache was compared with `forward`
    timed_prompt: int = 0
    first_token_ms: float = 0.0
    tokens_per_second: float = 0.0
    guess_cost: float = 0.0  # what each guessed token adds to a step, as a share of it


class AnswerPair(Record):
    """One prompt: what both models answered alike, and how each went on."""

    item: str = ""  # the sample that it came from
    prompt: str
    shared: str
    reference: str
    result: str
    gap: float | None


class Answers(Record):
    """Greedy answers to held-out prompts. A gap is how much less likely the original found our token."""

    prompts: int
    tokens: int  # the most in one answer
    equal: int
    usual_gap: float | None  # in nats: the median over the answers that part
    largest_gap: float | None
    examples: list[AnswerPair] = []


class Histogram(Record):
    """Values of the reference and of the result, counted in the same equal bins from `low` to `high`."""

    low: float
    high: float
    reference: list[int]
    result: list[int]


class Layer(Record):
    """One call of one module."""

    name: str  # the module's path; empty for the model itself
    call: int = 0  # 1 for a module's second call, and so on
    type: str
    status: Literal["measured", "absorbed", "unmeasured"]
    precision: Precision = "fp32"
    lowering: str | None = None  # static, dynamic, weight-only, ...
    precision_reason: str | None = None
    error: float | None = None
    local_error: float | None = None
    into: str | None = None  # absorbed: the name of the layer whose figures cover this one
    into_call: int = 0
    reason: str | None = None  # unmeasured: why; measured: a caveat, such as being seen through its ReLU
    histogram: Histogram | None = None  # the worst layers only
    channel_error: list[float] | None = None  # the worst layers only
    step_error: list[float] | None = None  # recurrent layers: `error` at each step of the sequence

    @property
    def label(self) -> str:
        return (self.name or "(model)") + (f"@{self.call}" if self.call else "")


class Pass(Record):
    """One rewrite that a pass applied or refused."""

    name: str = Field(alias="pass")
    layers: list[str]
    applied: bool
    reason: str


class Choice(Record):
    """One weight that the search has rounded. Its shares are estimates, of the whole model's."""

    layers: list[str]
    drift_share: float  # of the squared drift
    time_share: float  # of the time that int8 saves
    time_added: float | None = None  # by running it in float, as a share of the result's time


class TradeOff(Record):
    """A mix of precisions on the search's path from the fastest to float."""

    time_saved: float  # an estimate, as a share of what the result saves
    budget_used: float | None  # by the worst figure, on the search's samples
    measured: bool = False  # otherwise `budget_used` is an estimate
    chosen: bool = False
    time: float | None = None  # by the cost model, as a multiple of the result's
    limits: dict[str, float] = {}  # if it was measured: what it needs of each limit, with some room


class Search(Record):
    choices: list[Choice]
    trials: list[TradeOff]


class Speed(Record):
    """Median latencies of interleaved rounds, and their ratio."""

    fp32_ms: float
    result_ms: float
    speedup: float
    low: float | None = None  # four rounds in five had a ratio between these
    high: float | None = None
    noisy: bool = False
    shapes: dict[str, list[int]]


class Size(Record):
    fp32_bytes: int
    result_bytes: int


class Check(Record):
    """A verification of the shipped file. One that fails also stands in `Report.problems`."""

    name: str
    passed: bool
    detail: str
    lacks_samples: bool = False  # it fails only because an interval is too wide


class Advice(Record):
    text: str
    flags: list[str] = []  # arguments, unquoted


class Engine(Record):
    """What built the engine. It loads only with this library and version."""

    library: str
    version: str
    device: str | None  # None: it was built without a GPU
    bytes: int | None = None


class Gpu(Record):
    """For the TensorRT targets."""

    profile: dict[str, Range]  # by the name of the dynamic axis
    trtexec: str | None = None  # a shell command that builds the engine, from inside the folder
    engine: Engine | None = None


class Report(Record):
    format: int = FORMAT
    model: str
    ok: bool
    problems: list[str] = []  # why `ok` is false
    doubts: list[str] = []  # from `drift`: figures within the budget, on too few samples to be sure of it
    warnings: list[str] = []  # what the user must know even so: synthetic data, no gain in speed
    notes: list[str] = []  # what was assumed, and the flag that overrides it
    precision: Precision  # of the result; fp32 where lower precision did not pay
    simulated: bool = False  # drift was measured on the CPU in place of the target
    settings: Settings
    machine: Machine
    origin: Origin | None = None
    data: Data
    speed: Speed | None = None
    size: Size | None = None
    gpu: Gpu | None = None
    needs: Needs | None = None
    tasks: list[Purpose] | None = None  # None in a report from before there were any
    agreement: Agreement | None = None  # of several tasks, the lowest
    other_agreements: list[Agreement] = []
    arithmetic: Arithmetic | None = None
    suggestion: Suggestion | None = None
    task: TaskScore | None = None
    generation: Generation | None = None
    answers: Answers | None = None
    search: Search | None = None
    state: State | None = None
    seconds: dict[str, float] = {}  # that each stage took
    reused: list[str] = []  # what came from the cache, and was not worked out again
    command: list[str] | None = None  # that makes this result again; None if an argument was a Python object
    from_python: bool = False  # so advice is spelled as keyword arguments
    files: dict[str, str] = {}  # the SHA-256 of each model file that was written with this report
    inputs: list[Input]
    size_conditions: list[str] = []  # on the dynamic axes; the file fails at sizes that break one
    outputs: list[Output]
    layers: list[Layer]
    passes: list[Pass]
    checks: list[Check] = []
    advice: list[Advice] = []

    @property
    def ranges(self) -> dict[str, Range]:
        """The sizes that the result takes, for each axis that has a range."""
        given = named_ranges(self.settings.shape_range, [entry.spec for entry in self.inputs])
        return self.gpu.profile if self.gpu else given

    @property
    def incomplete_inputs(self) -> set[str]:
        return {entry.name for entry in self.inputs if entry.missing_values}


class Timing(Record):
    """The latency of one call, at one batch size and number of threads."""

    batch: int
    threads: int
    shapes: dict[str, list[int]]
    calls: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    samples_per_second: float
    # The rest is measured only in a comparison. A decoder's call is one step, which gives each row a token.
    speedup: float | None = None  # over the first model: the median of the rounds' ratios
    first_token_ms: float | None = None
    first_answer_ms: float | None = None  # of a fresh process
    peak_memory_bytes: int | None = None


class BenchedModel(Record):
    """One model of a comparison. `ok`, `drift` and `agreement` come from its report, if it has one."""

    model: str
    provider: str
    size_bytes: int
    ok: bool | None = None
    drift: float | None = None
    agreement: float | None = None
    agreement_measure: str | None = None  # the task and its metric, as in "classify: same_label"
    difference: float | None = None  # of its outputs from the `reference`'s, on the timed inputs
    unrelated: list[str] = []  # the outputs that are far from the `reference`'s, or have no match there
    timings: list[Timing] = []


class Benchmark(Record):
    """What `nnexport bench` reports. In a comparison, the fields before `models` are the first model's."""

    model: str
    provider: str
    synthetic: bool
    machine: Machine
    timings: list[Timing]
    models: list[BenchedModel] = []
    reference: str | None = None  # the model for which the inputs were made
    warnings: list[str] = []
    notes: list[str] = []
