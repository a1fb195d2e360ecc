"""Optimize a model of over 2 GB, move its folder and run it. Peak memory is a multiple of the weights.

    python -m tools.bench_large encoder
    python -m tools.bench_large decoder --precision int8

Both have random weights. The decoder has TinyLlama's shape, with 1.1 billion parameters, and gets --generate.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import nnexport
from tools import measure

_LIMITS = {"fp32": 1e-4, "int8": 0.1}


def write_encoder(folder: Path, blocks: int | None) -> tuple[list[str], int]:
    """The model, its samples and its answer to new ones. Returns nnexport's arguments, and the bytes."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True) for _ in range(blocks or 12))
    model, x = nn.Sequential(*layers).eval(), torch.randn(34, 16, 2048)
    torch.save(model, folder / "model.pt")
    np.save(folder / "data.npy", x[2:].numpy())
    with torch.no_grad():
        np.savez(folder / "unseen.npz", input=x[:2].numpy(), expected=model(x[:2]).numpy())
    return [f"{folder}/model.pt"], sum(weight.nbytes for weight in model.parameters())


def write_decoder(folder: Path, blocks: int | None) -> tuple[list[str], int]:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    widths = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    config = LlamaConfig.from_dict(widths | {"num_hidden_layers": blocks or 22})
    model, ids = LlamaForCausalLM(config).eval(), torch.randint(config.vocab_size, (50, 64))
    nn.init.normal_(
        model.model.embed_tokens.weight
    )  # or the blocks would amplify rounding as no trained one does
    model.save_pretrained(folder / "llama")
    np.save(folder / "data.npy", ids[2:].numpy())
    with torch.no_grad():
        np.savez(folder / "unseen.npz", input_ids=ids[:2].numpy(), expected=model(ids[:2]).logits.numpy())
    return [f"{folder}/llama", "--generate"], sum(weight.nbytes for weight in model.parameters())


def error_of(result: Path, unseen: Path) -> float:
    inputs = dict(np.load(unseen))
    expected = inputs.pop("expected")
    (actual,) = nnexport.load(result)(**inputs).values()
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> int:
    writers = {"encoder": write_encoder, "decoder": write_decoder}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=writers)
    parser.add_argument("--blocks", type=int, help="default: 12 in the encoder, and 22 in the decoder")
    parser.add_argument("--precision", action="append", choices=_LIMITS, help="default: both")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments, size = measure.isolated(writers[options.model], folder, options.blocks)
        arguments += ["--data", f"{folder}/data.npy", "-o", f"{folder}/out", "--no-cache"]
        print(f"{size / 1e9:.2f} GB of weights")
        for precision in options.precision or _LIMITS:
            command = [sys.executable, "-m", "nnexport", "optimize", *arguments, "--precision", precision]
            cost = measure.run(command, folder / "log")
            print((folder / "log").read_text())
            if cost["status"]:
                return 1
            moved = (folder / "out").rename(folder / precision)
            error = measure.isolated(error_of, moved, folder / "unseen.npz")
            print(f"{precision}: {cost['wall_seconds']:.0f} s, {cost['peak_bytes'] / size:.2f}x the weights")
            print(f"  error {error:.2g} after moving the folder", flush=True)
            if not error < _LIMITS[precision]:
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
