"""Fixing symbolic sizes leaves composites as composites."""

import numpy as np

import hostler as hl
from hostler.artifact.bundle import Contents
from hostler.artifact.entries import fixed_entry
from hostler.artifact.portable import compile_graph
from hostler.artifact.signature import Entry
from hostler.compiler import mlir, modules

SOURCE = """
def scaled(by: i32[], x: f32[m]) {
  return x * broadcast(convert(by, dtype=f32), shape=[m], axes=[])
}
def outer(x: f32[m]) {
  return composite(i32[](2), x, function="user.scaled", version=3, options=[["a", 1]], body=scaled)
}
def main(x: f32[n]) {
  y = composite(x, function="user.outer", version=1, options=[], body=outer)
  return composite(concat(y, y, axis=0), function="user.outer", version=1, options=[], body=outer)
}
"""
NO_RESULTS = """
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %code = stablehlo.constant dense<7> : tensor<i32>
  stablehlo.composite "user.report" %code, %x {decomposition = @nothing}
    : (tensor<i32>, tensor<?xf32>) -> ()
  return %x : tensor<?xf32>
}
func.func private @nothing(%code: tensor<i32>, %x: tensor<?xf32>) { return }
"""


def composites(artifact):
    """Each composite after sizes are fixed for an f32[3], as text."""
    types = hl.trace(hl.sin, "f32[3]").input_types
    bytecode, _ = fixed_entry(artifact._contents.entries["main"], types)
    with mlir.context():
        module = mlir.deserialize(bytecode)
        found = [op for op in modules.operations(module) if op.name == "stablehlo.composite"]
        return sorted(
            (
                modules.text_of(op, "name"),
                modules.text_of(op, "version", "0"),
                str(mlir.attributes(op).get("composite_attributes", "{}")),
                *(str(operand.type) for operand in op.operands),
            )
            for op in found
        )


def test_nested_composites_keep_their_attributes_and_constant_operands():
    artifact = hl.export(hl.parse(SOURCE))
    assert composites(artifact) == [
        ("user.outer", "1", "{}", "tensor<3xf32>"),
        ("user.outer", "1", "{}", "tensor<6xf32>"),
        ("user.scaled", "3", "{a = 1 : i64}", "tensor<i32>", "tensor<3xf32>"),
        ("user.scaled", "3", "{a = 1 : i64}", "tensor<i32>", "tensor<6xf32>"),
    ]
    np.testing.assert_array_equal(hl.load(artifact)(np.float32([1, 2])), [4, 8, 4, 8])


def test_a_composite_with_no_results_stays(tmp_path):
    (path := tmp_path / "m.mlir").write_text(NO_RESULTS)
    found = composites(hl.Artifact.read(path))
    assert found == [("user.report", "0", "{}", "tensor<i32>", "tensor<3xf32>")]


def test_a_composite_with_no_results_stays_through_export_and_within_a_call():
    source = """
    def nothing(x: f32[m]) { return }
    def report(x: f32[n]) {
      composite(x, function="user.report", version=1, options=[], body=nothing)
      return
    }
    def main(x: f32[n]) { report(x) return x }
    """
    graph = hl.parse(source)
    entry = Entry(compile_graph(graph), hl.export(graph)._contents.entries["main"].signature)
    found = composites(hl.Artifact(Contents({"main": entry}, {}, None)))
    assert found == [("user.report", "1", "{}", "tensor<3xf32>")]
