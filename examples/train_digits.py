"""Trains a small convolutional network on scikit-learn's digits, and exports its training step.

    python examples/train_digits.py               trains, and writes the step, state and data
    python examples/resume_training.py out        goes on training, from those files alone

It needs the `examples` extra.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits

import hostler as hl

BATCH, HELD_OUT = 32, 360
SHAPES = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "hidden": (64, 512), "head": (10, 64)}
OPTIMIZER = hl.optim.adamw(lambda step: 5e-3 / (1 + step / 200))

Tree = dict[str, Any]


def initial_state(seed: int) -> Tree:
    """Everything that a step changes: the weights, the optimizer's state and the random key."""
    key, *keys = hl.random.split(hl.random.key(seed), 1 + len(SHAPES))
    weights = {
        name: {
            "weight": hl.random.normal(own, shape) * math.sqrt(2 / math.prod(shape[1:])),
            "bias": hl.zeros(shape[0]),
        }
        for (name, shape), own in zip(SHAPES.items(), keys, strict=True)
    }
    return {"weights": weights, "optimizer": OPTIMIZER.init(weights), "key": key}


def network(weights: Tree, images: hl.Array, key: hl.Array | None = None) -> hl.Array:
    """From images [batch, 1, 8, 8] to logits [batch, 10]. With a key it applies dropout."""
    x = images
    for layer in (weights["conv1"], weights["conv2"]):
        x = hl.nn.relu(hl.nn.conv(x, layer["weight"], padding="same", bias=layer["bias"]))
    x = hl.nn.max_pool(x, 2).reshape(x.shape[0], 512)
    if key is not None:
        x = hl.nn.dropout(key, x, 0.25)
    hidden, head = weights["hidden"], weights["head"]
    x = hl.nn.linear(x, hidden["weight"], hidden["bias"], "relu", transpose_w=True)
    return hl.nn.linear(x, head["weight"], head["bias"], transpose_w=True)


def train_step(state: Tree, images: hl.Array, labels: hl.Array) -> tuple[Tree, hl.Array]:
    key, for_dropout = hl.random.split(state["key"])
    loss, gradients = hl.value_and_grad(
        lambda weights: hl.nn.cross_entropy(network(weights, images, for_dropout), labels)
    )(state["weights"])
    weights, optimizer = OPTIMIZER.update(state["weights"], gradients, state["optimizer"])
    return {"weights": weights, "optimizer": optimizer, "key": key}, loss


def accuracy(state: Tree, images: hl.Array, labels: hl.Array) -> hl.Array:
    return hl.mean(hl.argmax(network(state["weights"], images), axis=-1) == labels)


def digits() -> Tree:
    """The images and labels, shuffled once and split into those to train on and those held out."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels.astype(np.int32)
    held_out, train = np.split(np.random.default_rng(0).permutation(len(labels)), [HELD_OUT])
    return {
        "train": [images[train], labels[train]],
        "held_out": [images[held_out], labels[held_out]],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="where files are written")
    options = parser.parse_args(arguments)

    data, state = digits(), initial_state(options.seed)
    (images, labels), rng = data["train"], np.random.default_rng(options.seed)
    step = hl.jit(train_step, donate_argnums=0)
    for _ in track(range(options.epochs), "training"):
        for rows in rng.choice(len(labels), (len(labels) // BATCH, BATCH), replace=False):
            state, _ = step(state, images[rows], labels[rows])
    print(f"held-out accuracy: {float(hl.jit(accuracy)(state, *data['held_out'])):.1%}")

    options.out.mkdir(parents=True, exist_ok=True)
    specs = state, "f32[batch,1,8,8]", "i32[batch]"
    entries = {"train_step": (train_step, *specs), "accuracy": (accuracy, *specs)}
    hl.export(entries).save(options.out / "training.hostler")
    hl.nn.save_weights(options.out / "state.safetensors", state)
    hl.nn.save_weights(options.out / "data.safetensors", data)
    print(f"wrote training.hostler, state.safetensors and data.safetensors in {options.out}")


if __name__ == "__main__":
    main()
