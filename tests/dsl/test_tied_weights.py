"""Views of one captured array are replaced together. The oracle is NumPy on the new array."""

import json
import zipfile

import numpy as np
import pytest

import hostler as hl
from hostler.artifact import ties
from hostler.ir.types import TensorType

EMB = np.arange(24, dtype=np.float32).reshape(4, 6)
NEW = 100 - 3 * EMB
VIEWS = {
    "transpose": lambda w: w.T,
    "rows": lambda w: w[1:3],
    "backward": lambda w: w[::-1, 4::-2],
    "reshape": lambda w: w.reshape(2, 3, 4).swapaxes(0, 2),
    "broadcast": lambda w: np.broadcast_to(w[2], (3, 6)),
    "diagonal": np.diagonal,
    "bytes": lambda w: w.view(np.uint8),
    "windows": lambda w: np.lib.stride_tricks.sliding_window_view(w, 3, 1),
    "alias": lambda w: w[:],
}


def exported(view, emb=EMB, **options):
    return hl.export(lambda: (hl.asarray(emb), hl.asarray(view(emb))), **options)


def assert_gives(model, *expected):
    for actual, wanted in zip(model(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_follows_its_array_by_every_way_of_replacing_it(name, tmp_path):
    artifact, new = exported(VIEWS[name]), {"emb": NEW}
    assert list(artifact.weights) == ["constant0", "emb"]
    artifact.with_sizes().save(path := tmp_path / "m.hostler")
    hl.nn.save_weights(weights := tmp_path / "w.safetensors", new)
    loaded = hl.load(path)
    for model in (
        hl.load(artifact, weights=new),
        hl.load(path, weights=weights),
        hl.load(path, weights={"emb": hl.asarray(NEW)}),
        hl.load(hl.Artifact.read(path).with_weights({"emb": -EMB}).with_weights(weights)),
        hl.load(hl.export(lambda: loaded()), weights={"loaded.emb": NEW}),
    ):
        assert_gives(model, NEW, VIEWS[name](NEW))
    assert_gives(hl.load(artifact), EMB, VIEWS[name](EMB))


def test_ties_hold_on_a_mesh(tmp_path):
    exported(np.transpose, weight_shardings={"emb": hl.P("data")}).save(tmp_path / "m.hostler")
    model = hl.load(tmp_path / "m.hostler", mesh=hl.make_mesh(1, "data"), weights={"emb": NEW})
    assert_gives(model, NEW, NEW.T)


def test_ties_reach_across_entry_points_and_jitted_functions():
    head = hl.jit(lambda: hl.asarray(EMB.T))
    head()
    artifact = hl.export({"embed": (lambda: [hl.asarray(EMB)],), "head": (lambda: [head()],)})
    assert_gives(hl.load(artifact, weights={"EMB": NEW})["head"], NEW.T)


def test_replacing_a_part_changes_only_what_overlaps_it():
    left, right, middle, apart = EMB[:, :3], EMB[:, 3:], EMB[1:3, 2:4], EMB.copy()
    artifact = hl.export(lambda: [hl.asarray(x) for x in (left, right, middle, apart)])
    whole = np.hstack([NEW[:, :3], right])
    model = hl.load(artifact, weights={"left": NEW[:, :3]})
    assert_gives(model, NEW[:, :3], right, whole[1:3, 2:4], EMB)
    with pytest.raises(hl.ArgumentError, match="disagrees with the weights that it is tied to"):
        artifact.with_weights({"left": -left, "middle": middle})


def test_views_that_are_all_given_may_disagree_with_a_warning():
    artifact = exported(np.transpose)
    assert_gives(hl.load(artifact, weights={"emb": NEW, "constant0": NEW.T}), NEW, NEW.T)
    with pytest.warns(UserWarning, match="no longer tied"):
        untied = artifact.with_weights({"emb": NEW, "constant0": EMB.T})
    assert_gives(hl.load(untied, weights={"emb": -EMB}), -EMB, EMB.T)


def test_a_buffer_that_is_reused_gives_weights_that_are_not_tied():
    buffer = EMB.copy()

    def twice():
        first = hl.asarray(buffer)
        buffer[:] = NEW
        return first, hl.asarray(buffer.T)

    assert_gives(hl.load(hl.export(twice), weights={"buffer": -EMB}), -EMB, NEW.T)


def test_pytorch_tensors_are_tied_too():
    torch = pytest.importorskip("torch")
    model = hl.load(exported(lambda w: w.T, torch.tensor(EMB)), weights={"emb": NEW})
    assert_gives(model, NEW, NEW.T)


def test_a_bundle_that_records_no_ties_warns_of_a_likely_view(tmp_path):
    contents = exported(np.transpose)._contents._replace(ties=None)
    hl.Artifact(contents).save(path := tmp_path / "m.hostler")
    assert "ties" not in json.loads(zipfile.Path(path, "manifest.json").read_text())
    with pytest.warns(UserWarning, match="'constant0' keeps its values"):
        hl.load(path, weights={"emb": NEW})


@pytest.mark.parametrize(("offset", "strides"), [(0, [4, 4]), (0, [-4]), (0.5, [4]), (2**70, [4])])
def test_a_malformed_tie_is_refused(offset, strides):
    held = [{"a": {"offset": offset, "strides": strides}}]
    with pytest.raises((ValueError, TypeError)):
        found = ties.from_json(held, {"a": TensorType([6], hl.float32)})
        ties.follow(found, {"a": EMB[0]}, {"a": NEW[0]})
