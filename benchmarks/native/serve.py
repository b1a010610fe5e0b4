"""The Python side of the benchmark: serve.py BUNDLE DEVICE SECONDS OUT INPUT.npy..."""

import sys
import time
from pathlib import Path

import numpy as np

import hostler as hl

NEW_TOKENS = 64
# As it is prepared.
PROMPT_BUCKETS = [32]


def answer(model, inputs, note):
    began = time.monotonic()
    result = np.asarray(hl.tree.leaves(model(*inputs))[0])
    note(began)
    return result


def generate(model, inputs, note):
    cache, token, tokens = model["start"](), inputs[0], []
    for step in range(NEW_TOKENS):
        began = time.monotonic()
        token, cache = model["decode" if step else "prefill"](cache, token)
        tokens.append(token.item())
        note(began)
    return np.int32(tokens)


def main(bundle, device, seconds, out, *paths):
    options = {"buckets": True}
    if is_language := Path(bundle).stem == "llama":
        options = {"buckets": {"n": PROMPT_BUCKETS}, "donate_argnames": "cache"}
    model = hl.load(bundle, device=device, mmap=True, **options)
    each, spans = 1 if is_language else len(model["main"].signature()["inputs"]), []
    for request in range(len(paths) // each):
        inputs, end, before = list(map(np.load, paths[request * each :][:each])), 0, len(spans)
        while not end or time.monotonic() < end:
            work = generate if is_language else answer
            result = work(model, inputs, lambda began: spans.append((began, time.monotonic())))
            end = end or time.monotonic() + float(seconds)
        print("median:", np.median(np.diff(spans[before:])))
        wide = result.astype(np.float32) if result.dtype == hl.bfloat16 else result
        np.save(Path(out, f"{request}.npy"), wide)
    print("first:", spans[0][1])
    print(*(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line))


if __name__ == "__main__":
    main(*sys.argv[1:])
