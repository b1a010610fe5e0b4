import numpy as np
import pytest

import hostler as hl
from examples import gpt2

SMALL = gpt2.CONFIGS["small"]


def logits_on(device, weights, tokens, config):
    return hl.jit(gpt2.forward, static_argnames="config", device=device)(weights, tokens, config)


@pytest.fixture
def transformers():
    """The library, once distilgpt2 is at hand."""
    pytest.importorskip("torch")
    library = pytest.importorskip("transformers")
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            gpt2.model_file(gpt2.MODEL, name)
    except OSError:
        pytest.skip(f"{gpt2.MODEL} cannot be downloaded")
    return library


@pytest.mark.slow
def test_distilgpt2_matches_transformers_here_and_in_a_new_process(transformers, tmp_path, capsys):
    gpt2.main(["The Statue of Liberty stands in New", "--compare", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "[' York'" in printed and "from Transformers" in printed and "new process" in printed
    assert "all 20 tokens equal" in printed
    assert 'loc("gpt2.py"' in (tmp_path / "gpt2.mlir").read_text()
    (tmp_path / "gpt2.hostler").unlink()


@pytest.mark.slow
def test_the_gradient_of_every_distilgpt2_weight_matches_pytorch(transformers, rng):
    import torch

    weights, config = gpt2.pretrained()
    tokens = rng.integers(config.vocabulary, size=(2, 12), dtype=np.int32)
    step = hl.jit(hl.value_and_grad(gpt2.loss), static_argnums=2)
    loss, gradients = step(weights, tokens, config)
    theirs, given = (
        transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL),
        torch.tensor(tokens).long(),
    )
    their_loss = theirs(given, labels=given).loss
    their_loss.backward()
    assert float(loss) == pytest.approx(their_loss.item(), rel=1e-5)
    expected = {name: w.grad.numpy() for name, w in theirs.transformer.named_parameters()}

    def check(name, gradient):
        wanted = expected.pop(name)
        assert np.abs(np.asarray(gradient) - wanted).max() <= 1e-3 * np.abs(wanted).max(), name

    gpt2.fill(gradients, check)
    assert not expected


def test_decoding_with_a_cache_picks_what_the_whole_sequence_would(rng):
    weights = gpt2.seeded_weights(SMALL)
    generate = hl.load(gpt2.export(weights, SMALL, count=6))["generate"]
    for shape in ((1, 1), (3, SMALL.positions - 5)):
        prompt = rng.integers(SMALL.vocabulary, size=shape, dtype=np.int32)
        generated = np.asarray(generate(prompt))
        logits = logits_on(None, weights, np.concatenate([prompt, generated[:, :-1]], 1), SMALL)
        np.testing.assert_array_equal(np.argmax(logits, -1)[:, -6:], generated)
    with pytest.raises(hl.ShapeError, match="at most 59"):
        generate(np.zeros((1, 60), np.int32))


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
