"""ResNet-18 in hostler: timm's weights, as one bundle that takes any batch size.

    python examples/resnet.py                downloads timm/resnet18.a1_in1k, and saves the bundle
    python examples/resnet.py --compare      also checks it against timm, at batch sizes 1 and 32

The download needs the `examples` extra. `--compare` also needs torch and timm.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

import hostler as hl

MODEL = "timm/resnet18.a1_in1k"
TOLERANCE = 1e-3

# {"conv1", "bn1", "layer1": [block, block], ..., "fc"}, as the checkpoint names them.
Weights = dict[str, Any]


def conv_norm(conv: Weights, norm: Weights, x: hl.Array, stride: int = 1) -> hl.Array:
    kernel = conv["weight"]
    y = hl.nn.conv(x, kernel, stride, padding=kernel.shape[-1] // 2)
    statistics = norm["running_mean"], norm["running_var"]
    return hl.nn.batch_norm(y, *statistics, norm["weight"], norm["bias"])


def residual_block(weights: Weights, x: hl.Array) -> hl.Array:
    stride = 2 if "downsample" in weights else 1
    y = hl.nn.relu(conv_norm(weights["conv1"], weights["bn1"], x, stride))
    shortcut = conv_norm(*weights["downsample"], x, stride) if stride == 2 else x
    return hl.nn.relu(conv_norm(weights["conv2"], weights["bn2"], y) + shortcut)


def forward(weights: Weights, images: hl.Array) -> hl.Array:
    """From normalized images [batch, 3, height, width] to logits [batch, classes]."""
    x = hl.nn.relu(conv_norm(weights["conv1"], weights["bn1"], images, stride=2))
    x = hl.nn.max_pool(x, 3, stride=2, padding=1)
    for stage in range(1, 5):
        for block in weights[f"layer{stage}"]:
            x = residual_block(block, x)
    head = weights["fc"]
    return hl.nn.linear(hl.mean(x, axis=(2, 3)), head["weight"], head["bias"], transpose_w=True)


def checkpoint() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, "model.safetensors")


def timm_logits(weights_file: str, images: np.ndarray) -> np.ndarray:
    import timm
    import torch

    theirs = timm.create_model("resnet18", checkpoint_path=weights_file).eval()
    with torch.no_grad():
        return theirs(torch.tensor(images)).numpy()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", help="a safetensors file with timm's names")
    parser.add_argument("--size", type=int, default=224, help="the height and width of images")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the bundle is written")
    parser.add_argument("--compare", action="store_true", help="check against timm")
    options = parser.parse_args(arguments)

    weights_file, size = options.weights or checkpoint(), options.size
    weights, saved = hl.nn.load_weights(weights_file), options.out / "resnet18.hostler"
    options.out.mkdir(parents=True, exist_ok=True)
    hl.export(lambda images: forward(weights, images), f"f32[batch,3,{size},{size}]").save(saved)
    print(f"wrote {saved}")

    model, rng = hl.load(saved), np.random.default_rng(0)
    for batch in (1, 32):
        images = rng.standard_normal((batch, 3, size, size), np.float32)
        logits = model(images)
        print(f"batch {batch}: logits {logits.shape} of random images, on {logits.device}")
        if options.compare:
            difference = np.abs(np.asarray(logits) - timm_logits(weights_file, images)).max()
            print(f"  largest difference from timm: {difference:.1e}")
            if not difference <= TOLERANCE:
                sys.exit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
