import numpy as np
import pytest

import hostler as hl
from examples import gpt2

SMALL = gpt2.CONFIGS["small"]


def logits_on(device, weights, tokens, config):
    return hl.jit(gpt2.forward, static_argnames="config", device=device)(weights, tokens, config)


def test_distilgpt2_matches_transformers_here_and_in_a_new_process(tmp_path, capsys):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            gpt2.model_file(gpt2.MODEL, name)
    except OSError:
        pytest.skip(f"{gpt2.MODEL} cannot be downloaded")
    gpt2.main(["The Statue of Liberty stands in New", "--compare", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "[' York'" in printed and "from Transformers" in printed and "new process" in printed
    assert 'loc("gpt2.py"' in (tmp_path / "gpt2.mlir").read_text()
    (tmp_path / "gpt2.hostler").unlink()


def test_one_artifact_takes_any_batch_and_no_token_sees_a_later_one(rng):
    weights = gpt2.seeded_weights(SMALL)
    model = hl.load(gpt2.export(weights, SMALL))
    tokens = rng.integers(SMALL.vocabulary, size=(3, 9), dtype=np.int32)
    whole = np.asarray(logits_on(None, weights, tokens, SMALL))
    np.testing.assert_allclose(model(tokens[:2, :5]), whole[:2, :5], atol=1e-4)


def test_seeded_weights_give_the_same_logits_on_the_gpu_and_the_cpu(gpu, rng):
    config = gpt2.CONFIGS["full"]
    weights = gpt2.seeded_weights(config)
    tokens = rng.integers(config.vocabulary, size=(2, 32), dtype=np.int32)
    there, here = (logits_on(device, weights, tokens, config) for device in (gpu, "cpu"))
    assert there.device is gpu
    np.testing.assert_allclose(there, here, atol=gpt2.TOLERANCE, rtol=0)
