"""Goes on with the training that train_digits.py saved. It knows neither model nor optimizer.

python examples/resume_training.py out --steps 300
"""

import argparse
from pathlib import Path

import numpy as np
from rich.progress import track

import hostler as hl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()

    model = hl.load(options.folder / "training.hostler")
    state = hl.nn.load_weights(options.folder / "state.safetensors")
    data = hl.nn.load_weights(options.folder / "data.safetensors")
    (images, labels), rng = map(np.asarray, data["train"]), np.random.default_rng(0)

    print(f"held-out accuracy before: {float(model['accuracy'](state, *data['held_out'])):.1%}")
    for _ in track(range(options.steps), "training"):
        rows = rng.integers(len(labels), size=options.batch)
        state, _ = model["train_step"](state, images[rows], labels[rows])
    print(f"held-out accuracy after: {float(model['accuracy'](state, *data['held_out'])):.1%}")
    hl.nn.save_weights(options.folder / "state.safetensors", state)


if __name__ == "__main__":
    main()
