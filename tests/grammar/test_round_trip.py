"""Every graph prints, and parses back equal."""

import dataclasses

import numpy as np
import pytest

import hostler as hl
from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph, emit
from hostler.ir.dims import Dim
from hostler.ir.types import TensorType
from hostler.transforms.pipeline import prepare
from tests.table import CASES


def assert_round_trip(graph):
    parsed = hl.parse(text := str(graph))
    assert parsed == graph, text
    assert str(parsed) == text


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_case_parses_back_before_and_after_expansion(case, rng):
    specs = case.specs(case.dtype) if case.symbolic else case.inputs(rng, case.dtype)
    graph = hl.trace(case.function, *specs)
    assert_round_trip(graph)
    assert_round_trip(prepare(graph))


@pytest.mark.parametrize("dtype", dtypes.NAMES, ids=dtypes.NAMES.get)
def test_each_bit_of_a_literal_is_kept(dtype, rng):
    width = dtypes.real_part(dtype).itemsize
    bits = np.arange(256, dtype=np.uint8) if width == 1 else rng.integers(0, 256, 2048, np.uint8)
    arrays = [bits.view(dtype).reshape(2, -1)]
    if dtype in dtypes.INEXACT:
        edges = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 0.1, 1e-45, 1e16])
        with np.errstate(all="ignore"):
            arrays.append(edges.astype(dtype))
        # NaNs with payloads, the first of them signalling in the IEEE formats.
        payloads = np.array([np.inf, np.nan]).astype(dtypes.real_part(dtype)).view(f"u{width}") | 1
        arrays.append(payloads.view(dtype))
    arrays += [np.ones((), dtype), np.ones((3, 2), dtype), np.ones((2, 0, 3), dtype)]
    assert_round_trip(closed_graph(lambda: [emit(ops.Literal.of(x)) for x in arrays], []))


def test_numbers_print_as_people_write_them():
    array = np.array([0.1, -0.0, np.nan, -np.inf, 3], np.float32)
    graph = closed_graph(lambda: [emit(ops.Literal.of(array))], [])
    assert "f32[5]([0.1, -0.0, nan, -inf, 3.0])" in str(graph)


def test_sizes_keep_their_bounds_and_arithmetic():
    def f(x):
        n, m = x.shape
        return hl.ops.iota((n // 2 + 1, n * m, (n + m) % 3, n // m), 0, hl.int32), x.T

    graph = hl.trace(f, "f32[n,m]", bounds={"n": (2, 64), "m": (1, None)})
    assert "where 2 <= n <= 64, 1 <= m" in str(graph)
    assert_round_trip(graph)
    assert hl.parse(str(graph)) != hl.trace(f, "f32[n,m]", bounds={"m": (1, None)})


def test_a_region_that_is_used_twice_is_printed_once():
    step = hl.jit(hl.sin)
    for _ in range(40):
        step = hl.jit(lambda x, step=step: step(step(x)))
    graph = hl.trace(step, "f32[3]")
    assert len(str(graph)) < 10_000
    assert_round_trip(graph)


def test_regions_nested_as_deep_as_tracing_allows():
    def nested(depth, x):
        return hl.cond(x > 0, lambda x: nested(depth - 1, x), lambda x: x, x) if depth else x

    assert_round_trip(hl.trace(lambda x: nested(45, x), "f32[]"))


@pytest.mark.parametrize("name", ['a"b\\', "line\nbreak", "def", "größe", "\ud800", "# x", "add"])
def test_names_that_users_choose_stay_text(name):
    inner = closed_graph(lambda x: [x], [TensorType((), dtypes.float32)])
    graph = closed_graph(lambda x: [emit(ops.Call(name, inner), x)], inner.input_types)
    assert_round_trip(graph)
    assert_round_trip(
        hl.trace(lambda tree: tree[name] + tree["v0"], {name: "f32[]", "v0": "f32[]"})
    )


def test_a_composite_keeps_its_options_and_its_own_sizes():
    def composite(x, low):
        body = closed_graph(lambda y: [-y], [x.type.with_shape([Dim.named("s0", low)])])
        options = (("scale", 0.5), ("axes", (0, -1)), ("causal", True), ("as", dtypes.int8))
        return emit(ops.Composite("user.op", 2, (*options, ("mode", "none")), body), x)

    vector = TensorType([Dim.named("s0", 5)], dtypes.float32)
    assert_round_trip(closed_graph(lambda x: [composite(x, 0), composite(x, 2)], [vector]))


def test_a_loaded_module_in_a_graph_is_checked_as_it_is_parsed():
    graph = hl.trace(hl.load(hl.export(hl.sin, "f32[3]")), "f32[3]")
    assert_round_trip(graph)
    with pytest.raises(hl.ParseError, match="checksum"):
        hl.parse(str(graph).replace('bytecode="TU', 'bytecode="TV'))


def test_every_op_has_type_hints_that_the_parser_can_resolve():
    from hostler.grammar.parser import _fields

    for op in filter(dataclasses.is_dataclass, ops.OPS.values()):
        assert list(_fields(op)[0]) == [field.name for field in dataclasses.fields(op)]
