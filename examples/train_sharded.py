"""Trains a small GPT on a mesh. The model is written once; a strategy only says how arrays lie.

    python examples/train_sharded.py --cpu-devices 8 --strategy fully-sharded

Across processes, start each with the same address and its own --process-id, or under torchrun or
Slurm with --distributed. With --checkpoint, a run that is killed goes on where it was, on any mesh.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hostler as hl
from hostler import P


class Config(NamedTuple):
    vocabulary: int = 64
    context: int = 16
    width: int = 64
    heads: int = 8
    layers: int = 2
    dropout: float = 0.1


# The mesh axes that split a weight across its width, and across its heads or hidden units.
STRATEGIES = {
    "data-parallel": (None, None),
    "fully-sharded": ("data", None),
    "tensor-parallel": (None, "model"),
    "both": ("data", "model"),
}


def make_mesh(strategy, devices):
    count = len(devices)
    model = {"tensor-parallel": count, "both": math.gcd(count, 2)}.get(strategy, 1)
    return hl.make_mesh((count // model, model), ("data", "model"), devices=devices)


def weight_specs(strategy):
    width, hidden = STRATEGIES[strategy]
    into, out_of = P(None, width, hidden), P(None, hidden, width)
    layers = {"q": into, "k": into, "v": into, "o": out_of, "up": into, "down": out_of}
    return {
        "tokens": P(hidden, width),
        "positions": P(None, width),
        "layers": layers | {"gains": P(None, None, width)},
    }


def make_weights(config, make):
    """`make(number, shape)` gives each. The layers' are stacked, so `scan` compiles one layer."""
    n, d = config.layers, config.width
    shapes = dict.fromkeys("qkvo", (n, d, d)) | {"up": (n, d, 4 * d), "down": (n, 4 * d, d)}
    shapes |= {
        "gains": (n, 2, d),
        "tokens": (config.vocabulary, d),
        "positions": (config.context, d),
    }
    made = {name: make(number, shape) for number, (name, shape) in enumerate(shapes.items())}
    return {"tokens": made.pop("tokens"), "positions": made.pop("positions"), "layers": made}


def loss_of(config, weights, tokens, key):
    """The constraints say that a device keeps its own rows, so it is weights that travel."""
    split = hl.with_sharding_constraint

    def layer(x, inputs):
        w, key = inputs
        h = hl.nn.layer_norm(x, 1 + w["gains"][0])
        q, k, v = (
            split(h @ w[name], P("data", None, "model")).reshape(*x.shape[:2], config.heads, -1)
            for name in "qkv"
        )
        x = split(x + hl.nn.attention(q, k, v, causal=True).reshape(x.shape) @ w["o"], P("data"))
        h = split(hl.nn.layer_norm(x, 1 + w["gains"][1]) @ w["up"], P("data", None, "model"))
        h = split(hl.nn.gelu(h) @ w["down"], P("data"))
        return x + hl.nn.dropout(key, h, config.dropout), None

    x = split(weights["tokens"][tokens[:, :-1]] + weights["positions"], P("data"))
    keys = hl.random.split(key, config.layers)
    x, _ = hl.scan(hl.checkpoint(layer), x, (weights["layers"], keys))
    logits = split(hl.nn.layer_norm(x) @ weights["tokens"].T, P("data", None, "model"))
    return hl.nn.cross_entropy(logits, tokens[:, 1:])


OPTIMIZER = hl.optim.adamw(1e-2)


def state_specs(strategy):
    specs = weight_specs(strategy)
    return {"weights": specs, "optimizer": {"step": P(), "mean": specs, "square": specs}}


def initial_state(config):
    keys = hl.random.split(hl.random.key(0), 9)
    weights = make_weights(config, lambda i, shape: (hl.random.uniform(keys[i], shape) - 0.5) / 6)
    return {"weights": weights, "optimizer": OPTIMIZER.init(weights)}


def make_step(config, strategy, mesh):
    def step(state, tokens):
        key = hl.random.fold_in(hl.random.key(1), state["optimizer"]["step"])
        loss, gradients = hl.value_and_grad(loss_of, 1)(config, state["weights"], tokens, key)
        weights, optimizer = OPTIMIZER.update(state["weights"], gradients, state["optimizer"])
        return {"weights": weights, "optimizer": optimizer}, loss

    specs = state_specs(strategy)
    return hl.jit(
        step,
        mesh=mesh,
        in_shardings=(specs, P("data")),
        out_shardings=(specs, P()),
        donate_argnums=0,
    )


def batch(config, step, rows=8):
    """Rows that count up in ones or twos, so the next token can be learned."""
    starts, strides = np.random.default_rng(step).integers([0, 1], [64, 3], (rows, 2)).T
    counting = starts[:, None] + strides[:, None] * np.arange(config.context + 1)
    return (counting % config.vocabulary).astype(np.int32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", choices=STRATEGIES, default="fully-sharded")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save in and go on from")
    parser.add_argument("--cpu-devices", type=int, help="virtual devices in this process")
    parser.add_argument("--distributed", action="store_true", help="ask the launcher for peers")
    parser.add_argument("--address", help="host:port of process 0")
    parser.add_argument("--process-count", type=int)
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--heartbeat-timeout", type=int, default=60)
    args = parser.parse_args()

    if args.cpu_devices:
        hl.set_cpu_device_count(args.cpu_devices)
    if args.distributed or args.address:
        cluster = (args.address, args.process_count, args.process_id)
        hl.distributed.initialize(*cluster, heartbeat_timeout=args.heartbeat_timeout)
    devices = hl.devices("cpu" if args.cpu_devices else None)
    config, specs = Config(), state_specs(args.strategy)
    mesh = make_mesh(args.strategy, devices)

    if args.checkpoint and (args.checkpoint / "checkpoint.json").exists():
        shardings = hl.tree.map(lambda spec: hl.NamedSharding(mesh, spec), specs)
        state = hl.load_checkpoint(args.checkpoint, shardings)
    else:
        # Each device makes only its own blocks.
        state = hl.jit(lambda: initial_state(config), mesh=mesh, out_shardings=specs)()
    step = make_step(config, args.strategy, mesh)
    for number in range(int(state["optimizer"]["step"]), args.steps):
        state, loss = step(state, batch(config, number))
        if args.checkpoint:
            hl.save_checkpoint(args.checkpoint, state)
        if hl.distributed.process_index() == 0:
            print(f"step {number} loss {float(loss):.6f}", flush=True)


if __name__ == "__main__":
    main()
