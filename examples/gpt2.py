"""GPT-2 in hostler: run it, dump its StableHLO, save it, and run the saved file in a new process.

    python examples/gpt2.py "The capital of France is"     distilgpt2, from the Hugging Face hub
    python examples/gpt2.py --compare                      also checks it against Transformers
    python examples/gpt2.py --seeded small                 random weights, with no download

Real weights need the `examples` extra. `--compare` also needs torch and transformers.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hostler as hl

MODEL = "distilbert/distilgpt2"
TOLERANCE = 1e-3

# {"wte", "wpe", "ln_f", "h": [{"ln_1", "attn", "ln_2", "mlp"}, ...]}, as the checkpoint names them.
Weights = dict[str, Any]


class Config(NamedTuple):
    """The defaults are distilgpt2's."""

    layers: int = 6
    heads: int = 12
    width: int = 768
    vocabulary: int = 50257
    positions: int = 1024
    epsilon: float = 1e-5


CONFIGS = {"full": Config(), "small": Config(2, 4, 64, 256, 64)}


def linear(weights: Weights, x: hl.Array) -> hl.Array:
    return x @ weights["weight"] + weights["bias"]


def layer_norm(weights: Weights, x: hl.Array, epsilon: float) -> hl.Array:
    centred = x - hl.mean(x, axis=-1, keepdims=True)
    variance = hl.mean(centred * centred, axis=-1, keepdims=True)
    return centred / hl.sqrt(variance + epsilon) * weights["weight"] + weights["bias"]


def gelu(x: hl.Array) -> hl.Array:
    return 0.5 * x * (1 + hl.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x: hl.Array) -> hl.Array:
    powers = hl.exp(x - hl.stop_gradient(hl.max(x, axis=-1, keepdims=True)))
    return powers / hl.sum(powers, axis=-1, keepdims=True)


def attend(q: hl.Array, k: hl.Array, v: hl.Array, visible: hl.Array) -> hl.Array:
    """q, k and v are [batch, heads, sequence, width]. `visible` is [queries, keys]."""
    scores = q @ hl.permute_dims(k, (0, 1, 3, 2)) / math.sqrt(q.shape[-1])
    return softmax(hl.where(visible, scores, -math.inf)) @ v


def attention(weights: Weights, x: hl.Array, heads: int) -> hl.Array:
    batch, length, width = x.shape
    packed = linear(weights["c_attn"], x).reshape(batch, length, 3, heads, width // heads)
    q, k, v = hl.permute_dims(packed, (2, 0, 3, 1, 4))
    position = hl.arange(length)
    mixed = attend(q, k, v, position[:, None] >= position)
    return linear(weights["c_proj"], hl.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape))


def mlp(weights: Weights, x: hl.Array) -> hl.Array:
    return linear(weights["c_proj"], gelu(linear(weights["c_fc"], x)))


@hl.jit(static_argnames="config")
def block(weights: Weights, x: hl.Array, config: Config) -> hl.Array:
    """As a named function it is traced and lowered once for all the layers."""
    x = x + attention(weights["attn"], layer_norm(weights["ln_1"], x, config.epsilon), config.heads)
    return x + mlp(weights["mlp"], layer_norm(weights["ln_2"], x, config.epsilon))


def forward(weights: Weights, tokens: hl.Array, config: Config) -> hl.Array:
    """From tokens [batch, sequence] to next-token logits [batch, sequence, vocabulary]."""
    words, places = hl.asarray(weights["wte"]["weight"]), hl.asarray(weights["wpe"]["weight"])
    x = words[tokens] + places[: tokens.shape[1]]
    for layer in weights["h"]:
        x = block(layer, x, config)
    return layer_norm(weights["ln_f"], x, config.epsilon) @ words.T


def export(weights: Weights, config: Config) -> hl.Artifact:
    """One artifact, with its weights, for any batch and any length that the model takes."""
    return hl.export(
        lambda tokens: forward(weights, tokens, config),
        "i32[batch,sequence]",
        bounds={"sequence": (1, config.positions)},
    )


def weight_shapes(config: Config) -> Weights:
    """The tree of weights, with an empty array of the right shape at each leaf."""

    def layer(*shape: int) -> Weights:
        return {"weight": np.empty(shape, np.float32), "bias": np.empty(shape[-1], np.float32)}

    width = config.width
    return {
        "wte": {"weight": layer(config.vocabulary, width)["weight"]},
        "wpe": {"weight": layer(config.positions, width)["weight"]},
        "ln_f": layer(width),
        "h": [
            {
                "ln_1": layer(width),
                "attn": {"c_attn": layer(width, 3 * width), "c_proj": layer(width, width)},
                "ln_2": layer(width),
                "mlp": {"c_fc": layer(width, 4 * width), "c_proj": layer(4 * width, width)},
            }
            for _ in range(config.layers)
        ],
    }


def fill(tree: Any, make: Any, path: tuple[str, ...] = ()) -> Any:
    """The tree with `make(name, leaf)` at each leaf. A name is like "h.0.ln_1.bias"."""
    if isinstance(tree, dict):
        return {key: fill(part, make, (*path, key)) for key, part in tree.items()}
    if isinstance(tree, list):
        return [fill(part, make, (*path, str(index))) for index, part in enumerate(tree)]
    return make(".".join(path), tree)


def seeded_weights(config: Config, seed: int = 0) -> Weights:
    rng = np.random.default_rng(seed)

    def draw(name: str, leaf: np.ndarray) -> np.ndarray:
        is_gain = leaf.ndim == 1 and name.endswith("weight")
        return rng.standard_normal(leaf.shape, np.float32) / math.sqrt(config.width) + is_gain

    return fill(weight_shapes(config), draw)


def model_file(model: str, name: str) -> str:
    """A file of a model, which is a folder or a name on the Hugging Face hub."""
    if Path(model).is_dir():
        return str(Path(model, name))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def pretrained(model: str = MODEL) -> tuple[Weights, Config]:
    from safetensors.numpy import load_file

    given = json.loads(Path(model_file(model, "config.json")).read_bytes())
    keys = ("n_layer", "n_head", "n_embd", "vocab_size", "n_positions", "layer_norm_epsilon")
    config = Config(*(given[key] for key in keys))
    saved = load_file(model_file(model, "model.safetensors"))
    arrays = {name.removeprefix("transformer."): array for name, array in saved.items()}
    return fill(weight_shapes(config), lambda name, _: arrays[name]), config


def transformers_logits(model: str, tokens: np.ndarray) -> np.ndarray:
    import torch
    from transformers import GPT2LMHeadModel

    with torch.no_grad():
        return GPT2LMHeadModel.from_pretrained(model)(torch.tensor(tokens).long()).logits.numpy()


def run_in_new_process(saved: Path, tokens: np.ndarray) -> np.ndarray:
    """Runs the file with the `hostler run` command, which knows nothing of this script."""
    given, returned = saved.with_name("tokens.npy"), saved.with_name("logits.npz")
    np.save(given, tokens)
    command = [sys.executable, "-m", "hostler", "run", saved, given, "-o", returned]
    subprocess.run(command, check=True)
    with np.load(returned) as results:
        return results["result"]


def check(other: str, logits: np.ndarray, others: np.ndarray) -> None:
    difference = np.abs(logits - others).max()
    print(f"largest difference from {other}: {difference:.1e}")
    if not difference <= TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt", nargs="?", default="The quick brown fox jumps over the lazy")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where files are written")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--seeded", choices=CONFIGS, help="use random weights and tokens")
    source.add_argument("--compare", action="store_true", help="check against Transformers")
    options = parser.parse_args(arguments)

    if options.seeded:
        config = CONFIGS[options.seeded]
        weights, show = seeded_weights(config), str
        tokens = np.random.default_rng(0).integers(config.vocabulary, size=(2, 16), dtype=np.int32)
    else:
        from tokenizers import Tokenizer

        weights, config = pretrained(options.model)
        tokenizer = Tokenizer.from_file(model_file(options.model, "tokenizer.json"))
        tokens, show = np.array([tokenizer.encode(options.prompt).ids], np.int32), tokenizer.decode
        if not 1 <= tokens.size <= config.positions:
            parser.error(f"a prompt has 1 to {config.positions} tokens, not {tokens.size}")

    result = hl.jit(forward, static_argnames="config")(weights, tokens, config)
    logits = np.asarray(result)
    likeliest = np.argsort(-logits[0, -1])[:5].tolist()
    print(f"likeliest next tokens, on {result.device}:", [show([token]) for token in likeliest])
    if result.device.platform != "cpu":
        on_cpu = hl.jit(forward, static_argnames="config", device="cpu")(weights, tokens, config)
        check("the CPU", logits, np.asarray(on_cpu))
    if options.compare:
        check("Transformers", logits, transformers_logits(options.model, tokens))

    options.out.mkdir(parents=True, exist_ok=True)
    artifact, saved = export(weights, config), options.out / "gpt2.hostler"
    (options.out / "gpt2.mlir").write_text(artifact.mlir(), "utf-8")
    artifact.save(saved)
    print(f"wrote gpt2.mlir and gpt2.hostler in {options.out}")
    check("the saved file in a new process", logits, run_in_new_process(saved, tokens))


if __name__ == "__main__":
    main()
