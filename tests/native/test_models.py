"""Small seeded versions of MiniLM, ResNet-18 and a Llama, from C, against PyTorch and Python."""

import numpy as np
import pytest

import hostler as hl
from examples import chat, resnet
from tests.native import runner

pytestmark = pytest.mark.slow


def serve(built, folder, requests):
    """The first result of each request, all from one process, which must not have loaded Python."""
    paths = runner.save_inputs(folder.parent / "in", [x for inputs in requests for x in inputs])
    (out := folder.parent / "out").mkdir()
    printed = runner.execute(built / "serve", folder, 0, out, *paths)
    assert "VmHWM" in printed and "libpython" not in printed
    return runner.load_results(out)


def test_an_imported_encoder_serves_several_batches_and_lengths(built, tmp_path, rng, capsys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=3000, hidden_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    on_gpu = runner.platform() == "gpu"
    module = transformers.BertModel(config).eval().to(torch.bfloat16 if on_gpu else torch.float32)
    artifact = hl.from_torch(module, "i64[batch,n]", "i64[batch,n]", bounds={"n": (1, 512)})
    options = "--size batch=1:3 --size n=1:48 --buckets batch=1,3 --buckets n=16,48"
    folder = runner.prepare(artifact, tmp_path / "deploy", options)
    assert ("cuDNN" if on_gpu else "C++") in capsys.readouterr().out
    shapes = [(1, 5), (2, 16), (1, 33), (3, 47)]
    requests = [(rng.integers(3000, size=s), np.int64(np.ones(s).cumsum(1) != 3)) for s in shapes]
    for inputs, found in zip(requests, serve(built, folder, requests), strict=True):
        with torch.no_grad():
            expected = module(*map(torch.tensor, inputs))[0].float()
        np.testing.assert_allclose(found, expected, atol=0.07 if on_gpu else 1e-5, strict=True)


def test_a_narrow_resnet_18_classifies_as_in_python(built, tmp_path, rng):
    def drawn(*shape):
        return rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)

    def layer(width, before, side):
        names = "weight", "bias", "running_mean", "running_var"
        norm = {name: rng.random(width, np.float32) / 2 + 0.5 for name in names}
        return {"weight": drawn(width, before, side, side)}, norm

    weights = dict(zip(("conv1", "bn1"), layer(before := 8, 3, 7), strict=True))
    for stage, width in enumerate((8, 16, 32, 64), 1):
        for _ in range(2):
            parts = [*layer(width, before, 3), *layer(width, width, 3)]
            block = dict(zip(("conv1", "bn1", "conv2", "bn2"), parts, strict=True))
            block |= {"downsample": layer(width, before, 1)} if width != before else {}
            weights.setdefault(f"layer{stage}", []).append(block)
            before = width
    weights["fc"] = {"weight": drawn(1000, 64), "bias": drawn(1000)}
    artifact = hl.export(lambda images: resnet.forward(weights, images), "f32[batch,3,64,64]")
    folder = runner.prepare(artifact, tmp_path / "deploy", "--size batch=1:4 --buckets batch=4")
    images = rng.standard_normal((3, 3, 64, 64), np.float32)
    (found,), expected = serve(built, folder, [[images]]), np.asarray(hl.load(artifact)(images))
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max(), strict=True)


def test_a_decoding_loop_gives_the_tokens_of_transformers(built, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=258, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes
    )
    (module := transformers.LlamaForCausalLM(config).eval()).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    options, prompt = "--size n=1:16 --donate cache", [5, 200, 17, 17, 90]
    folder = runner.prepare(chat.convert(tmp_path, 24), tmp_path / "deploy", options)
    expected = module.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)[0, 5:]
    found = runner.execute(built / "decode", folder, 20, *prompt)
    assert list(map(int, found.split())) == expected.tolist() and len(set(found.split())) > 5
    said = runner.execute(built / "decode", folder, 21, *prompt, status=1)
    assert "the cache is full: 25 tokens do not fit 24" in said
