"""Small seeded versions of Transformers' models. scripts/torch_models.py runs the pretrained."""

import copy

import numpy as np
import pytest

import hostler as hl
from hostler.ir.types import TensorType
from hostler.specialize.core import Options, specialize
from tests.runtime.test_targets import H100

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.importers.pytorch import torch_models  # noqa: E402
from tests.importers.pytorch.torch_models import MODELS, relative_error  # noqa: E402

pytestmark = pytest.mark.slow
SIZES = {"batch": 2, "n": 64}
CUDNN = "cuDNN flash attention"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_one_file_matches_pytorch_at_three_shapes(name, tmp_path):
    module, specs = torch_models.seeded(name)
    hl.from_torch(module, **specs).save(tmp_path / "m.hostler")
    model = hl.load(tmp_path / "m.hostler")
    assert model.weights.keys() <= module.state_dict().keys()
    for sizes in MODELS[name].sizes:
        assert torch_models.output_error(model, module, specs, sizes) < 1e-4


def test_bert_fine_tunes_with_the_gradients_of_pytorch():
    module, specs = torch_models.seeded("bert")
    model = hl.load(hl.from_torch(module, **specs))
    error, losses = torch_models.fine_tune(model, module, specs, steps=5, learning_rate=0.02)
    ours, theirs = np.transpose(losses)
    assert error < 1e-4 and ours[-1] < 0.8 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_a_cache_comes_back_as_keys_and_values():
    module, _ = torch_models.seeded("gpt2")
    ids = torch.tensor([[5, 7, 9]])
    found, wanted = hl.load(hl.from_torch(module, ids))(ids.numpy()), module(ids)
    (cache,) = wanted.keys() - {"logits"}
    for (keys, values), layer in zip(found[cache], wanted[cache].layers, strict=True):
        assert relative_error(keys, layer.keys) < 1e-5 > relative_error(values, layer.values)


@pytest.fixture(scope="module", params=["bert", "llama"])
def in_bf16(request):
    module, specs = torch_models.seeded(request.param)
    return hl.from_torch(module.bfloat16(), **specs), module, specs


def test_an_h100_would_be_given_cudnn_for_each_attention(in_bf16):
    entry, weights = in_bf16[0]._contents.entries["main"], in_bf16[0].weights
    arrays = [*torch_models.inputs_for(in_bf16[2], SIZES).values()]
    arrays += [weights[name] for name in entry.signature.weights]
    program = specialize(entry, [TensorType(x.shape, x.dtype) for x in arrays], H100, Options())
    assert [choice.kernel for choice in program.choices if "attention" in choice.site] == [
        CUDNN
    ] * 2


def test_bf16_attention_gets_its_kernel_and_agrees(gpu, in_bf16):
    artifact, module, specs = in_bf16
    model, inputs = hl.load(artifact, device=gpu), torch_models.inputs_for(specs, SIZES)
    choices = model.explain(**inputs).kernels
    assert [(c.kernel, c.count) for c in choices if "attention" in c.operation] == [(CUDNN, 2)]
    # Two runs in bf16 differ by their rounding, so each is measured against one in float32.
    exact = torch_models.call_torch(copy.deepcopy(module).float(), specs, inputs)
    found, rounded = model(**inputs), torch_models.call_torch(module, specs, inputs)
    for key, wanted in exact.items():
        assert relative_error(found[key], wanted) < 3 * relative_error(
            rounded[key].float().detach(), wanted
        )
