import pytest

import hostler as hl
from examples import resnet


def test_one_bundle_matches_timm_at_two_batch_sizes_with_seeded_weights(tmp_path, capsys):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    torch.manual_seed(0)
    # Fresh norms are the identity or zero, and would hide half of the network.
    arrays = {
        name: (torch.rand(x.shape) + 0.25 if x.ndim == 1 else x).numpy()
        for name, x in timm.create_model("resnet18").state_dict().items()
    }
    path = tmp_path / "model.safetensors"
    hl.nn.save_weights(path, arrays)
    resnet.main(["--weights", str(path), "--size", "64", "--compare", "--out", str(tmp_path)])
    assert capsys.readouterr().out.count("difference from timm") == 2


def test_the_pretrained_weights_match_timm(tmp_path, capsys):
    pytest.importorskip("timm")
    try:
        resnet.checkpoint()
    except OSError:
        pytest.skip(f"{resnet.MODEL} cannot be downloaded")
    resnet.main(["--compare", "--out", str(tmp_path)])
    assert capsys.readouterr().out.count("difference from timm") == 2
