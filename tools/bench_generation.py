"""Decoding speed and fidelity of `--generate`, beside onnxruntime-genai or PyTorch with its own cache.

    python -m tools.bench_generation smollm2 smollm2-int4 distilgpt2 t5-small reference

Results are built once, into the work folder, from the first half of WikiText-2. KL is measured on the second
half. The SmolLM2 rows need the package onnxruntime-genai. The first table is the plain step, without guessed
tokens. The second has whole answers through the chat template, at each tool's defaults.
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nnexport
from nnexport import models
from nnexport.results.machine import describe_machine
from nnexport.runtimes.onnxruntime import OrtRunner
from tools import measure
from tools.tasks import log_softmax
from tools.workloads import DATA, SMOLLM2, given_text

Decode = Callable[[np.ndarray, int], object]  # a prompt, and how many tokens to add to it
Score = Callable[[dict[str, np.ndarray]], np.ndarray]

PROMPT, NEW_TOKENS, WINDOW, ANSWER = 64, 64, 256, 32
TASKS = {  # the instruction in front of a passage; None: open questions
    "summarize": "Summarize this passage.",
    "correct": "Correct the spelling and punctuation of this passage.",
    "open chat": None,
}
QUESTIONS = (
    "How do I bake bread at home?",
    "Why is the sky blue?",
    "What should I see on a first visit to Rome?",
    "Tell me a story about a lighthouse.",
    "How can I learn to play the piano?",
    "What is the difference between weather and climate?",
)
_QUIET_SECONDS = 0.15  # until the last candidate's idle threads have stopped spinning


@dataclass(frozen=True)
class Case:
    model: str | None  # None: the reference decoder, with random weights, on the text's bytes
    flags: str = ""
    genai: str | None = None  # the peer's precision


CASES = {
    "smollm2": Case(SMOLLM2, genai="int8"),
    "smollm2-int4": Case(SMOLLM2, "--precision int4 --max-kl 0.2 --max-drift 0.4", "int4"),
    "distilgpt2": Case("distilbert/distilgpt2"),
    "t5-small": Case("google-t5/t5-small"),
    "reference": Case(None),
}


class GenerationBench:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.case, self.options, self.folder = CASES[name], options, options.work / name
        lines = (options.data / "wikitext2_valid.txt").read_text("utf-8").splitlines()
        self.given, unseen = given_text(options.data), "\n".join(lines[len(lines) // 2 :])
        self.passages = [x.strip() for x in unseen.splitlines() if 500 < len(x) < 700]
        self.model: Any
        if self.case.model is None:
            torch.manual_seed(0)
            self.model, self.tokens = models.TransformerLM(256).eval(), np.array(list(unseen.encode()))
        else:
            import transformers as hf

            two_parts = hf.AutoConfig.from_pretrained(self.case.model).is_encoder_decoder
            auto = hf.AutoModelForSeq2SeqLM if two_parts else hf.AutoModelForCausalLM
            self.model = auto.from_pretrained(self.case.model, dtype=torch.float32).eval()
            self.tokenizer: Any = hf.AutoTokenizer.from_pretrained(self.case.model)
            self.tokens = np.array(self.tokenizer(unseen).input_ids)
        self.has_encoder = self.case.model is not None and self.model.config.is_encoder_decoder

    def build(self) -> Iterator[str]:
        """Whatever the work folder lacks."""
        work, threads = self.options.work, str(self.options.threads)
        commands = {}
        if self.case.model is None:
            torch.save(self.model, model := work / "reference.pt")
            np.save(
                data := work / "bytes.npy", np.array(list(self.given.encode()[: 512 * 128])).reshape(-1, 128)
            )
        else:
            (data := work / "given.txt").write_text(self.given, "utf-8")
        ours = [
            "nnexport",
            "optimize",
            self.case.model or model,
            "--generate",
            "--no-cache",
            "--data",
            data,
            "--threads",
            threads,
        ]
        commands[self.folder] = [*ours, *shlex.split(self.case.flags), "-o", self.folder]
        if precision := self.case.genai:
            peer = ["onnxruntime_genai.models.builder", "-m", self.case.model, "-p", precision, "-e", "cpu"]
            commands[self.peer] = [
                *peer,
                "-c",
                work / "cache",
                "-o",
                self.peer,
                "--extra_options",
                "hf_token=false",
            ]
        for folder, command in commands.items():
            if not (folder / "model.onnx").exists():
                cost = measure.run([sys.executable, "-m", *map(str, command)], log := Path(f"{folder}.log"))
                if cost["status"]:
                    raise SystemExit(f"Building {folder} failed: see {log}")
                seconds, peak = cost["wall_seconds"], cost["peak_bytes"] / 1e9
                yield f"Built {folder} in {seconds:.0f} s and {peak:.1f} GB."

    @property
    def peer(self) -> Path:
        return self.options.work / f"genai-{self.case.genai}"

    def rows(self) -> Iterator[str]:
        session = nnexport.load(self.folder, threads=self.options.threads)
        plain: dict[str, Any] = {"stop": (), "prompt_lookup_num_tokens": 0}
        decoders: dict[str, Decode] = {
            "nnexport": lambda ids, count: session.generate(input_ids=ids, max_new_tokens=count, **plain)
        }
        scorers: dict[str, Score] = {"nnexport": lambda batch: session(**batch)["logits"]}
        if self.case.genai:
            name = f"onnxruntime-genai {self.case.genai}"
            decoders[name], scorers[name] = self._genai(), self._genai_scores()
        else:
            decoders["PyTorch" + " with its cache" * bool(self.case.model)] = self._pytorch
        times, kl = self._times(decoders) if self.options.rounds else {}, self._kl(scorers)
        peer = list(decoders)[1]
        for name in decoders:
            cells = ["", "", ""]
            if times:
                first, step = np.median(times[name], 0)
                over = statistics.median(times[peer][:, 1] / times[name][:, 1])
                cells = [f"{1 / step:.0f}", f"{over:.2f}x", f"{1000 * first:.0f} ms"]
            yield f"| {self.folder.name} | {name} | {' | '.join(cells)} | {kl.get(name, 0):.2g} |"

    def task_rows(self) -> Iterator[str]:
        """The peer makes as many tokens as our answer has. Each time is taken from the first token on."""
        session, peer = nnexport.load(self.folder, threads=self.options.threads), self._genai()

        def ours(ids: np.ndarray, count: int) -> np.ndarray:
            return session.generate(input_ids=ids, max_new_tokens=count)

        for task, instruction in TASKS.items():
            passages = self.passages[:: len(self.passages) // len(QUESTIONS)][: len(QUESTIONS)]
            seconds = np.zeros((2, 2))  # ours and the peer's, for one token and for all
            for text in [f"{instruction}\n\n{x}" for x in passages] if instruction else QUESTIONS:
                chat = [{"role": "user", "content": text}]
                ids = np.array(
                    [self.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids]
                )
                counts = (1, ours(ids, 2 * NEW_TOKENS).shape[1])
                rounds = [[[_timed(x, ids, n) for n in counts] for x in (ours, peer)] for _ in range(3)]
                seconds += np.median(rounds, 0)
            (first, whole), (peers_first, peers_whole) = seconds
            later = (peers_whole - peers_first) / (whole - first)
            yield f"| {self.folder.name} | {task} | {later:.2f}x | {peers_whole / whole:.2f}x |"

    def _times(self, decoders: dict[str, Decode]) -> dict[str, np.ndarray]:
        """For each round, the seconds to the first token and for each later one. The first round warms up."""
        found: dict[str, list[tuple[float, float]]] = {name: [] for name in decoders}
        for number in range(self.options.rounds + 1):
            prompt = self.tokens[None, number * PROMPT :][:, :PROMPT]
            for name in list(decoders)[:: 1 if number % 2 else -1]:
                seconds = [_timed(decoders[name], prompt, count) for count in (1, 1 + NEW_TOKENS)]
                found[name].append((seconds[0], (seconds[1] - seconds[0]) / NEW_TOKENS))
        return {name: np.array(rounds[1:]) for name, rounds in found.items()}

    def _kl(self, scorers: dict[str, Score]) -> dict[str, float]:
        """The mean for each token, on windows spread over the text."""
        found: dict[str, list[float]] = {name: [] for name in scorers}
        for start in np.linspace(0, len(self.tokens) - WINDOW, self.options.windows, dtype=int):
            batch = {"input_ids": self.tokens[None, start : start + (PROMPT if self.has_encoder else WINDOW)]}
            if self.has_encoder:
                answer = self._pytorch(batch["input_ids"], ANSWER).numpy()
                batch |= {"attention_mask": np.ones_like(batch["input_ids"]), "decoder_input_ids": answer}
            tensors = {name: torch.tensor(x) for name, x in batch.items()}
            y = self.model(**tensors).logits if self.case.model else self.model(tensors["input_ids"])
            log_p = log_softmax(y.numpy())
            for name, score in scorers.items():
                terms = np.exp(log_p) * (log_p - log_softmax(score(batch)))
                found[name].append(float(terms.sum(-1, dtype=np.float64).mean()))
        return {name: statistics.mean(values) for name, values in found.items()}

    def _pytorch(self, prompt: np.ndarray, count: int) -> torch.Tensor:
        ids = torch.tensor(prompt)
        if self.case.model:
            options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
            return self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        for _ in range(count):
            ids = torch.cat([ids, self.model(ids)[:, -1:].argmax(2)], 1)
        return ids

    def _genai(self) -> Decode:
        import onnxruntime_genai as genai

        config = genai.Config(str(self.peer))
        threads = {"session_options": {"intra_op_num_threads": self.options.threads}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        model = genai.Model(config)

        def decode(prompt: np.ndarray, count: int) -> None:
            options, length = genai.GeneratorParams(model), prompt.shape[1] + count
            options.set_search_options(do_sample=False, min_length=length, max_length=length)
            generator = genai.Generator(model, options)
            generator.append_tokens(prompt[0].astype(np.int32))
            for _ in range(count):
                generator.generate_next_token()

        return decode

    def _genai_scores(self) -> Score:
        runner, config = OrtRunner(self.peer / "model.onnx", threads=self.options.threads), self.model.config
        empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
        cache = {spec.name: empty for spec in runner.inputs if spec.name.startswith("past")}
        return lambda batch: runner(batch | cache | {"attention_mask": np.ones_like(batch["input_ids"])})[
            "logits"
        ]


def _timed(decode: Decode, prompt: np.ndarray, count: int) -> float:
    time.sleep(_QUIET_SECONDS)
    start = time.perf_counter()
    decode(prompt, count)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with wikitext2_valid.txt")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "nnexport-generation"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="of timing; 0 measures only KL")
    parser.add_argument("--windows", type=int, default=16, help="of text, for KL")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    print(f"{describe_machine().cpu}, {options.threads} threads, a prompt of {PROMPT} tokens\n")
    print(
        "| Model | Tool | Tokens a second | Over the peer | First token | KL |\n|---|---|---:|---:|---:|---:|"
    )
    tasks: list[str] = []
    for name in options.cases:
        bench = GenerationBench(name, options)
        for line in bench.build():
            print(line, file=sys.stderr)
        print(*bench.rows(), sep="\n", flush=True)
        tasks += bench.task_rows() if bench.case.genai and options.rounds else ()
    if tasks:
        print(
            "\n| Model | Task | Decoding, over the peer | With the prompt |",
            "|---|---|---:|---:|",
            *tasks,
            sep="\n",
        )


if __name__ == "__main__":
    main()
