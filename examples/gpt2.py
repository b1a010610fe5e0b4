"""GPT-2 in hostler: save it with its decoding loop, generate text, and run it in a new process.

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
# A layer's keys and values, each [batch, sequence, heads, width].
Cache = tuple[hl.Array, hl.Array]


class Config(NamedTuple):
    """The defaults are distilgpt2's."""

    layers: int = 6
    heads: int = 12
    width: int = 768
    vocabulary: int = 50257
    positions: int = 1024
    epsilon: float = 1e-5


CONFIGS = {"full": Config(), "small": Config(2, 4, 64, 256, 64)}


def linear(weights: Weights, x: hl.Array, activation: str | None = None) -> hl.Array:
    return hl.nn.linear(x, weights["weight"], weights["bias"], activation)


def layer_norm(weights: Weights, x: hl.Array, config: Config) -> hl.Array:
    return hl.nn.layer_norm(x, weights["weight"], weights["bias"], config.epsilon)


@hl.jit(static_argnames="config")
def block(
    weights: Weights, x: hl.Array, config: Config, cache: Cache | None, position: hl.Array | None
) -> tuple[hl.Array, Cache]:
    """One layer, on a whole sequence, or on the one token at `position` with a cache of the others.

    As a named function it is traced and lowered once for all the layers.
    """
    packed = linear(weights["attn"]["c_attn"], layer_norm(weights["ln_1"], x, config))
    heads = (*x.shape[:2], config.heads, config.width // config.heads)
    q, k, v = (part.reshape(heads) for part in hl.split(packed, 3, axis=-1))
    if cache is None:
        mixed = hl.nn.attention(q, k, v, causal=True)
    else:
        k, v = cache[0].at[:, position].set(k[:, 0]), cache[1].at[:, position].set(v[:, 0])
        mixed = hl.nn.attention(q, k, v, mask=hl.arange(k.shape[1]) <= position)
    x = x + linear(weights["attn"]["c_proj"], mixed.reshape(x.shape))
    hidden = linear(weights["mlp"]["c_fc"], layer_norm(weights["ln_2"], x, config), "gelu_tanh")
    return x + linear(weights["mlp"]["c_proj"], hidden), (k, v)


def transformer(
    weights: Weights,
    tokens: hl.Array,
    config: Config,
    caches: list[Cache] | None = None,
    position: hl.Array | None = None,
) -> tuple[hl.Array, list[Cache]]:
    """The last layer's output [batch, sequence, width], and each layer's keys and values."""
    places = hl.asarray(weights["wpe"]["weight"])
    x = hl.nn.embedding(tokens, weights["wte"]["weight"])
    x = x + (places[: tokens.shape[1]] if caches is None else places[position])
    kept = []
    for layer, cache in zip(weights["h"], caches or [None] * config.layers, strict=True):
        x, cache = block(layer, x, config, cache, position)
        kept.append(cache)
    return x, kept


def to_logits(weights: Weights, x: hl.Array, config: Config) -> hl.Array:
    normal = layer_norm(weights["ln_f"], x, config)
    return hl.nn.linear(normal, weights["wte"]["weight"], transpose_w=True)


def forward(weights: Weights, tokens: hl.Array, config: Config) -> hl.Array:
    """From tokens [batch, sequence] to next-token logits [batch, sequence, vocabulary]."""
    return to_logits(weights, transformer(weights, tokens, config)[0], config)


def loss(weights: Weights, tokens: hl.Array, config: Config) -> hl.Array:
    """The mean cross entropy of each token, given those before it."""
    return hl.nn.cross_entropy(forward(weights, tokens[:, :-1], config), tokens[:, 1:])


def generate(weights: Weights, prompt: hl.Array, config: Config, count: int) -> hl.Array:
    """The `count` tokens [batch, count] that follow the prompt, each the likeliest in its turn."""

    def likeliest(x: hl.Array) -> hl.Array:
        return hl.argmax(to_logits(weights, x[:, -1], config), axis=-1)

    def step(state: Any, position: hl.Array) -> tuple[Any, hl.Array]:
        token, caches = state
        x, caches = transformer(weights, token[:, None], config, caches, position)
        token = likeliest(x)
        return (token, caches), token

    x, caches = transformer(weights, prompt, config)
    room = ((0, 0), (0, count - 1), (0, 0), (0, 0))
    first, caches = likeliest(x), hl.tree.map(lambda cache: hl.pad(cache, room), caches)
    _, rest = hl.scan(step, (first, caches), hl.arange(count - 1) + prompt.shape[1])
    return hl.concat([first[:, None], rest.T], axis=1)


def export(weights: Weights, config: Config, count: int = 20) -> hl.Artifact:
    """One artifact with two entry points, which take any batch and any length that fits.

    "main" gives logits. "generate" holds the whole loop that decodes `count` tokens.
    """
    return hl.export(
        {
            "main": (lambda tokens: forward(weights, tokens, config), "i32[batch,sequence]"),
            "generate": (
                lambda tokens: generate(weights, tokens, config, count),
                "i32[batch,prompt]",
            ),
        },
        bounds={"sequence": (1, config.positions), "prompt": (1, config.positions - count + 1)},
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
    given = json.loads(Path(model_file(model, "config.json")).read_bytes())
    keys = ("n_layer", "n_head", "n_embd", "vocab_size", "n_positions", "layer_norm_epsilon")
    config = Config(*(given[key] for key in keys))
    saved = hl.nn.load_weights(model_file(model, "model.safetensors"))
    saved = saved.get("transformer", saved)
    for layer in saved["h"]:
        # Some checkpoints hold the causal mask as if it were a weight.
        layer["attn"] = {name: layer["attn"][name] for name in ("c_attn", "c_proj")}
    return saved, config


def transformers_results(model: str, tokens: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Its logits, and its greedy tokens."""
    import torch
    from transformers import GPT2LMHeadModel

    theirs, prompt = GPT2LMHeadModel.from_pretrained(model), torch.tensor(tokens).long()
    theirs.generation_config.eos_token_id = None
    with torch.no_grad():
        whole = theirs.generate(prompt, do_sample=False, max_new_tokens=count)
        return theirs(prompt).logits.numpy(), whole[:, tokens.shape[1] :].numpy()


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
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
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
    length, count = tokens.shape[1], options.tokens
    if min(length, count) < 1 or length + count > config.positions + 1:
        parser.error(
            f"the model has {config.positions} positions, so it cannot follow "
            f"a prompt of {length} tokens with {count} more"
        )

    options.out.mkdir(parents=True, exist_ok=True)
    artifact, saved = export(weights, config, count), options.out / "gpt2.hostler"
    (options.out / "gpt2.mlir").write_text(artifact.mlir(), "utf-8")
    artifact.save(saved)
    print(f"wrote gpt2.mlir and gpt2.hostler in {options.out}")

    model = hl.load(saved)
    result, generated = model(tokens), np.asarray(model["generate"](tokens))
    logits = np.asarray(result)
    likeliest = np.argsort(-logits[0, -1])[:5].tolist()
    print(f"likeliest next tokens, on {result.device}:", [show([token]) for token in likeliest])
    print("generated:", show([*tokens[0].tolist(), *generated[0].tolist()]))
    if result.device.platform != "cpu":
        check("the CPU", logits, np.asarray(hl.load(saved, device="cpu")(tokens)))
    if options.compare:
        their_logits, their_tokens = transformers_results(options.model, tokens, count)
        check("Transformers", logits, their_logits)
        if not np.array_equal(generated, their_tokens):
            sys.exit(f"Transformers generates other tokens: {show(their_tokens[0].tolist())}")
        print(f"all {count} tokens equal those of Transformers")
    check("the saved file in a new process", logits, run_in_new_process(saved, tokens))


if __name__ == "__main__":
    main()
