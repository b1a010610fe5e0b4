"""Which StableHLO version a file is written in, and what a wrong one gives."""

import re

import numpy as np
import pytest

import hostler as hl
from hostler.artifact import versions
from hostler.compiler import mlir


def test_every_version_that_jaxlib_writes_is_a_target(tmp_path):
    for target in versions._minor_versions():
        hl.export(hl.tan, "f32[3]", target=target).save(path := tmp_path / "m.mlirbc")
        assert f"StableHLO_v{target}\0".encode() in path.read_bytes()[:40]
    assert hl.export(hl.tan, "f32[3]").target == "1.0.0"
    assert hl.export(hl.tan, "f32[3]", target="newest").target == mlir.NEWEST_VERSION


def test_the_oldest_version_runs_with_symbolic_sizes():
    model = hl.load(hl.export(lambda x: hl.tan(x) + 1, "f32[n]", target=mlir.OLDEST_VERSION))
    np.testing.assert_allclose(model(np.ones(2, np.float32)), np.tan(1) + 1, rtol=1e-6)


@pytest.mark.parametrize(
    "target", ["0.1.0", "0.21", "0.99", "0.99.1", "1.999", "99.0.0", "one", 1.0, None]
)
def test_a_version_that_cannot_be_written_names_those_that_can(target):
    with pytest.raises(hl.ArgumentError, match=re.escape(mlir.NEWEST_VERSION)):
        hl.export(hl.sin, "f32[]", target=target)


def test_a_type_that_is_too_new_names_itself_its_line_and_its_version():
    def narrow(x):
        y = x * 2
        return hl.astype(y, "f8e3m4")

    with pytest.raises(
        hl.ArtifactError, match=r"f8e3m4 needs StableHLO 1\.7\.0.*1\.5\.0"
    ) as caught:
        hl.export(narrow, "f32[3]", target="1.5.0")
    assert caught.value.location.source() == 'return hl.astype(y, "f8e3m4")'
    assert hl.describe(hl.export(narrow, "f32[3]", target="1.9.0"))["oldest_target"] == "1.7.0"


def test_an_op_that_is_too_new_names_itself_its_line_and_its_version():
    with pytest.raises(hl.ArtifactError, match=r"composite needs StableHLO 0\.19\.0") as caught:
        hl.export(lambda x: hl.debug_print("{}", x), "f32[3]", target="0.18.0")
    assert caught.value.location.source().startswith("hl.export(lambda x: hl.debug_print")


def test_a_file_from_a_newer_producer_names_both_versions(tmp_path):
    hl.export(hl.sin, "f32[]").save(path := tmp_path / "m.mlirbc")
    path.write_bytes(path.read_bytes().replace(b"_v1.0.0", b"_v9.0.0"))
    with pytest.raises(
        hl.ArtifactError, match=rf"9\.0\.0, and this jaxlib .* {mlir.NEWEST_VERSION}"
    ):
        hl.load(path)
