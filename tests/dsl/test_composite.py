"""`hl.composite`, and a built-in composite that has no rule but its body."""

import enum
import re

import numpy as np
import pytest

import hostler as hl
from hostler.ir import ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.transforms.decompose import DECOMPOSITIONS

X = np.linspace(-1, 2, 6)


@hl.composite("acme.scaled_tanh", version=3)
def scaled_tanh(x, *, scale=2.0):
    return hl.tanh(x) * scale


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def composites(artifact):
    return {(c["name"], c["version"]): c["count"] for c in hl.describe(artifact)["composites"]}


def operand_counts(artifact):
    found = re.findall(r'stablehlo\.composite "acme[^"]*"([^{]*)', artifact.mlir())
    return [operands.count("%") for operands in found]


def everywhere(function, *arguments):
    """The results of an eager call, of jit, of a loaded artifact and of parsed text."""
    graph = hl.trace(function, *arguments)
    assert hl.parse(str(graph)) == graph
    runs = (
        function,
        hl.jit(function),
        hl.load(hl.export(function, *arguments)),
        hl.parse(str(graph)),
    )
    return [run(*arguments) for run in runs]


@pytest.fixture(params=["a user's", "built-in"])
def twice_tanh(request, monkeypatch):
    if request.param == "a user's":
        return scaled_tanh

    monkeypatch.setattr(ops.base, "OPS", {})

    @ops.attributed
    class ScaledTanh(ops.CompositeOp):
        scale: float

        def result_types(self, x):
            return (x,)

    monkeypatch.setitem(ops.OPS, "scaled_tanh", ScaledTanh)
    monkeypatch.setitem(DECOMPOSITIONS, ScaledTanh, lambda op, x: [prims.tanh(x) * op.scale])
    return hl.jit(lambda x: hl.Array(emit(ScaledTanh(2.0), x._data)))


def test_the_body_gives_the_values(twice_tanh):
    for result in everywhere(twice_tanh, X):
        close(result, 2 * np.tanh(X))
    assert sum(composites(hl.export(twice_tanh, "f32[n]")).values()) == 1


def test_the_body_gives_both_derivatives_to_second_order_and_vmap(twice_tanh):
    def forward(f):
        return lambda x: hl.jvp(f, (x,), (hl.ones_like(x),))[1]

    def reverse(f):
        return hl.grad(lambda x: f(x).sum())

    slope = 2 / np.cosh(X) ** 2
    for inner in (forward, reverse):
        close(inner(twice_tanh)(X), slope)
        close(hl.vmap(inner(twice_tanh))(X.reshape(2, 3)), slope.reshape(2, 3))
        close(inner(hl.vmap(twice_tanh))(X), slope)
        for outer in (forward, reverse):
            close(outer(inner(twice_tanh))(X), -2 * np.tanh(X) * slope)


def test_the_artifact_has_the_name_the_version_and_the_attributes(tmp_path):
    class Mode(enum.StrEnum):
        fast = "fast"

    @hl.composite("acme.sub.op_1", version=0)
    def op(x, *, axes, on=True, to=hl.float16, rate=np.float32(0.5), unset=None, **more):  # noqa: B008
        return x.sum(tuple(axes)).astype(to)

    def function(x):
        return op(x, axes=[0, -1], mode=Mode.fast, limit=-np.inf, gap=np.nan, empty=())

    hl.export(function, "f32[2,3]").save(path := tmp_path / "m.hostler")
    text = hl.Artifact.read(path).mlir()
    for part in ("axes = [0, -1]", "on = true", 'to = "f16"', "rate = 5.0", 'mode = "fast"'):
        assert part in text
    assert "unset" not in text and composites(path) == {("acme.sub.op_1", 0): 1}
    x = np.ones((2, 3), np.float32)
    assert [float(y) for y in everywhere(function, x)] == [6] * 4
    for report in (hl.jit(function).explain(x), hl.load(path).explain(x)):
        assert [(k.operation, k.kernel) for k in report.kernels] == [("acme.sub.op_1", None)]


def test_a_users_text_stays_text():
    label = 'a"} : () -> ()\n\\00 é\0 {0} %x'
    tagged = hl.composite("acme.tagged")(lambda x, *, label: x + len(label))
    for result in everywhere(lambda x: tagged(x, label=label), X):
        close(result, X + len(label))
    (node,) = hl.parse(str(hl.trace(lambda x: tagged(x, label=label), X))).nodes
    assert node.op.options == (("label", label),)


def test_attributes_that_python_calls_equal_stay_apart():
    noted = hl.composite("acme.noted")(lambda x, *, note: -x)
    text = hl.export(lambda x: [noted(x, note=n) for n in (1, 1.0, True, 1)], "f32[2]").mlir()
    assert re.findall(r"note = ([\w.]+)", text) == ["1", "1.000000e", "true"]


def test_trees_python_numbers_weights_and_outer_values(tmp_path, rng):
    weight = rng.normal(size=(2000,))

    def function(x, y):
        @hl.composite("acme.mix")
        def mix(parts, count, gain=0.1, absent=None):
            total = parts["a"] * count + parts["b"][0] * gain + y
            return {"sum": total, "more": (total.sum() * weight[:3].sum() * weight, None)}

        return mix({"a": x, "b": [x * x]}, 3)

    total = 3 * X + 0.1 * X**2 + 5
    hl.export(function, "f64[n]", "f64[]").save(path := tmp_path / "m.hostler")
    for run in (function, hl.jit(function), hl.load(path)):
        found = run(X, np.float64(5))
        close(found["sum"], total)
        close(found["more"][0], total.sum() * weight[:3].sum() * weight)
    swapped = hl.load(path, weights={"weight": 0 * weight})
    close(swapped(X, np.float64(5))["more"][0], 0 * weight)
    dx, dy = hl.grad(lambda x, y: function(x, y)["sum"].sum(), (0, 1))(X, np.float64(5))
    close(dx, 3 + 0.2 * X)
    close(dy, 6)
    close(hl.vmap(lambda y: function(X, y)["sum"])(np.float64([5, 6]))[1], total + 1)


def test_a_python_int_stays_weak_and_must_fit():
    shifted = hl.composite("acme.shifted")(lambda x, by: x + by)
    x = np.uint8([1, 2])
    for run in (shifted, hl.jit(shifted), hl.load(hl.export(shifted, x, 1))):
        np.testing.assert_array_equal(run(x, 3), x + 3, strict=True)
        with pytest.raises(hl.IntegerRangeError):
            run(x, 300)


def test_composites_nest_and_sit_in_loops_branches_and_checkpoints():
    @hl.composite("acme.steps")
    def steps(x, *, count):
        return hl.fori_loop(0, count, lambda _, x: scaled_tanh(x, scale=1.5), x)

    def function(x):
        x = hl.scan(lambda x, _: (steps(x, count=2), None), x, None, length=2)[0]
        x = hl.cond(x.sum() > 0, hl.checkpoint(scaled_tanh), hl.negative, x)
        return hl.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, scaled_tanh(c[1])), (0, x))[1]

    y, slope = X, 1
    for scale in [1.5] * 4 + [2] * 2:
        y, slope = scale * np.tanh(y), slope * scale / np.cosh(y) ** 2
    for result in everywhere(function, X):
        close(result, y)
    close(hl.load(hl.export(function, "f64[n]"))(X), y)
    close(hl.grad(lambda x: function(x).sum())(X), slope)
    close(hl.jvp(function, (X,), (np.ones(6),))[1], slope)
    close(hl.vmap(function)(np.stack([X, X]))[1], y)
    assert set(composites(hl.export(function, X))) == {("acme.steps", 1), ("acme.scaled_tanh", 3)}


@hl.composite("acme.pairs")
def pairs(x):
    return x.reshape(-1, 2).sum(1)


@hl.composite("acme.rows")
def rows(flat, like):
    return flat.reshape(like.shape[0], -1).sum(1) * like


def sized_by_a_closure(x):
    ramp = hl.composite("acme.ramp")(lambda total: hl.arange(x.shape[1]) * total)
    return ramp(x.sum())


SYMBOLIC = {
    "twice": (
        lambda x: pairs(hl.concat([x[0], x[0]])),
        lambda x: np.tile(x[0], 2).reshape(-1, 2).sum(1),
        1,
    ),
    "product": (lambda x: scaled_tanh(x.reshape(-1)), lambda x: 2 * np.tanh(x.ravel()), 1),
    "related": (lambda x: rows(x.reshape(-1), x[:, 0]), lambda x: x.sum(1) * x[:, 0], 3),
    "closure": (sized_by_a_closure, lambda x: np.arange(x.shape[1]) * x.sum(), 2),
    "factor": (
        lambda x: hl.composite("acme.fold")(lambda v: v.reshape(x.shape).sum(0))(x.reshape(-1)),
        lambda x: x.sum(0),
        3,
    ),
}


@pytest.mark.parametrize(("function", "oracle", "operands"), SYMBOLIC.values(), ids=SYMBOLIC)
def test_symbolic_sizes(function, oracle, operands, rng):
    bounds = {"b": (1, None), "n": (1, None)}
    artifact = hl.export(function, "f64[b,n]", bounds=bounds)
    graph = hl.trace(function, "f64[b,n]", bounds=bounds)
    assert operand_counts(artifact) == [operands] and hl.parse(str(graph)) == graph
    gradient = hl.grad(lambda x: (function(x) ** 2).sum())
    models = [hl.load(artifact), graph, hl.load(hl.export(graph, "f64[2*m,k]"))]
    models.append(hl.load(hl.export(function, "f64[b,n]", bounds=bounds, target="0.18.0")))
    for shape in [(2, 3), (4, 1)]:
        x, v = rng.normal(size=(2, *shape))
        for model in models:
            close(model(x), oracle(x))
    batched = hl.export(hl.vmap(function), "f64[lanes,b,n]", bounds=bounds)
    close(hl.load(batched)(np.stack([x, v]))[1], oracle(v))
    found = np.asarray(hl.load(hl.export(gradient, "f64[b,n]", bounds=bounds))(x))
    difference = ((oracle(x + 1e-6 * v) ** 2).sum() - (oracle(x - 1e-6 * v) ** 2).sum()) / 2e-6
    assert (found * v).sum() == pytest.approx(difference, rel=1e-6)


def test_what_a_body_needs_of_a_size_is_checked_at_each_call():
    top = hl.composite("acme.top")(lambda x: hl.top_k(x, 5)[0])
    outer = hl.composite("acme.outer")(lambda x: top(x) + 1)
    for function in (lambda x: outer(x.reshape(-1)), lambda x: outer(hl.concat([x[0], x[0]]))):
        model = hl.load(hl.export(function, "f64[b,n]"))
        assert float(model(X.reshape(1, 6))[0]) == 3
        with pytest.raises(hl.ShapeError, match=r"needs 5 <= (b\*n|2\*n)"):
            model(X[:2].reshape(1, 2))


def test_a_target_without_composites_gets_the_bodies(rng):
    def function(x):
        return scaled_tanh(hl.nn.linear(x, x)), hl.linalg.det(x)

    artifact, x = hl.export(function, "f64[3,3]", target="0.18.0"), rng.normal(size=(3, 3))
    assert composites(artifact) == {}
    y, determinant = hl.load(artifact)(x)
    close(y, 2 * np.tanh(x @ x))
    close(determinant, np.linalg.det(x))


def test_prints_and_checks_in_a_body_keep_their_order(capsys):
    @hl.composite("acme.report")
    def report(x, *, label):
        hl.debug_print(label + " {}", x.sum())
        hl.check((x >= 0).all(), "negative")

    def function(x):
        report(x, label="first")
        hl.debug_print("second")
        report(x + 1, label="third")
        return x.sum()

    x = np.float32([1, 2])
    for run in (
        function,
        hl.jit(function),
        hl.load(hl.export(function, "f32[n]")),
        hl.grad(function),
    ):
        run(x)
        assert capsys.readouterr().out == "first 3.0\nsecond\nthird 5.0\n"
        with pytest.raises(hl.CheckError, match="negative"):
            run(-x)
        capsys.readouterr()
    hl.vmap(lambda x: report(x, label="lane"))(x)
    assert capsys.readouterr().out == "lane 1.0\nlane 2.0\n"


def test_debug_nans_names_the_op_in_the_body():
    @hl.composite("acme.entropy")
    def entropy(p):
        return -(p * hl.log(p)).sum()

    for run in (entropy, hl.jit(entropy)):
        with hl.debug_nans(), pytest.raises(hl.CheckError, match="arose in log") as caught:
            run(X)
        assert caught.value.location.source() == "return -(p * hl.log(p)).sum()"


def test_custom_derivatives_work_inside_and_around():
    @hl.custom_jvp
    def rounded(x):
        return hl.round(x)

    rounded.defjvps(lambda t, y, x: 3 * t)
    inside = hl.composite("acme.inside")(lambda x: rounded(x) * 2)
    gradient = hl.grad(lambda x: inside(x.reshape(-1)).sum())
    close(hl.load(hl.export(gradient, "f64[b,n]"))(X.reshape(2, 3)), np.full((2, 3), 6))

    around = hl.custom_vjp(lambda x: scaled_tanh(x))
    around.defvjp(lambda x: (y := scaled_tanh(x), y), lambda y, g: (g * (2 - y * y / 2),))
    step = hl.export(hl.grad(lambda x: around(x).sum()), X)
    close(hl.load(step)(X), 2 / np.cosh(X) ** 2)
    assert composites(step) == {("acme.scaled_tanh", 3): 1}


def test_a_result_that_no_lane_changes_stays_shared():
    both = hl.composite("acme.both")(lambda x, y: (x + 1, y + 1))

    def function(x):
        x, steps = both(x, hl.asarray(1))
        return hl.fori_loop(0, steps, lambda _, x: 2 * x, x)

    assert ops.Select not in hl.trace(hl.vmap(function), X).op_classes
    close(hl.vmap(function)(X), 4 * (X + 1))


def test_a_name_defined_again_never_runs_a_stale_body(tmp_path):
    versions = []
    for number, (ours, numpy) in enumerate([(hl.sin, np.sin), (hl.cos, np.cos)] * 2):
        again = hl.composite("acme.again")(lambda x: ours(x))  # noqa: B023
        for result in everywhere(again, X):
            close(result, numpy(X))
        hl.export(again, "f64[n]").save(tmp_path / f"{number}.hostler")
        versions.append(hl.load(tmp_path / f"{number}.hostler"))
    sine, cosine = versions[:2]
    close(sine(X), np.sin(X))
    close(hl.jit(lambda x: sine(x) + 2 * cosine(x) + 4 * again(x))(X), np.sin(X) + 6 * np.cos(X))


def test_an_eager_call_sees_what_the_body_reads_now():
    state = {"gain": 1.0, "weight": np.ones(6)}
    gained = hl.composite("acme.gained")(lambda x: x * state["gain"] * state["weight"])
    close(gained(X), X)
    state["gain"] = 2.0
    state["weight"] *= 3
    close(gained(X), 6 * X)


@pytest.mark.parametrize(
    ("name", "options", "body"),
    [
        ("hostler.top_k", '[["k", 3]]', "x, iota(type=i32[3,3], axis=1)"),
        ("hostler.sharding_constraint", '[["split", []], ["open", []]]', "-x"),
        ("stablehlo.cholesky", '[["lower", true]]', "-x"),
        ("chlo.erf", "[]", "-x"),
        ("mhlo.erf", "[]", "-x"),
    ],
)
def test_text_that_takes_a_reserved_name_runs_its_own_body(name, options, body):
    x = np.float32([[4, 1, 2], [1, 5, 0], [2, 0, 6]])
    plain = f"def body(x: f32[3,3]) {{ return {body} }}\n"
    call = f'composite(x, function="{name}", version=1, options={options}, body=body)'
    graph = hl.parse(f"{plain} def main(x: f32[3,3]) {{ return {call} }}")
    for run in (graph, hl.load(hl.export(graph))):
        np.testing.assert_array_equal(hl.tree.leaves(run(x))[0], -x if body == "-x" else x)
    with pytest.raises(hl.ArgumentError, match="is reserved"):
        hl.composite(name)


def test_a_file_whose_composite_has_the_name_of_a_stablehlo_op_runs_its_own_body(tmp_path):
    negated = hl.composite("acme.op")(lambda x, *, lower=True: -x)
    text = hl.export(negated, "f32[2,2]").mlir().replace('"acme.op"', '"stablehlo.cholesky"')
    (path := tmp_path / "m.mlir").write_text(text)
    close(hl.load(path)(np.eye(2, dtype=np.float32)), -np.eye(2))


@pytest.mark.parametrize(
    "name", ["tanh", "", "acme.", "a b.c", 'a."b', "é.x", "1a.b", "a.b\n", len]
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(hl.ArgumentError, match="the name of a composite"):
        hl.composite(name)


@pytest.mark.parametrize("version", [-1, 2**31, 1.0, "1", True, None])
def test_a_bad_version_is_refused(version):
    with pytest.raises(hl.ArgumentError, match=r"the version of acme\.op"):
        hl.composite("acme.op", version=version)


@pytest.mark.parametrize("held", [X, {"a": 1}, 1j, 2**63, b"x", "\ud800", (1, None), len])
def test_a_bad_attribute_is_refused(held):
    with pytest.raises(hl.ArgumentError, match=r"'scale' of acme\.scaled_tanh") as caught:
        scaled_tanh(X, scale=held)
    assert caught.value.location.source() == "scaled_tanh(X, scale=held)"


def test_a_traced_attribute_is_refused_and_a_static_one_is_not():
    with pytest.raises(hl.ArgumentError, match="static_argnames"):
        hl.jit(scaled_tanh)(X, scale=3.0)
    close(hl.jit(scaled_tanh, static_argnames="scale")(X, scale=3.0), 3 * np.tanh(X))
    close(hl.grad(scaled_tanh)(np.float64(0), scale=3.0), 3)
    with pytest.raises(
        hl.TraceError, match=r"positional argument of acme\.scaled_tanh holds a str"
    ):
        scaled_tanh("x")


@pytest.mark.parametrize("suffix", ["hostler", "mlir", "mlirbc"])
def test_bodies_with_no_operand_no_work_or_no_element(suffix, tmp_path):
    ramp = hl.composite("acme.ramp")(lambda *, count: hl.arange(count))
    same = hl.composite("acme.same")(lambda x, flag: (x, x, flag, 1.5))
    nothing = hl.composite("acme.nothing")(lambda x: None)

    def function(x):
        return ramp(count=3), same(x, True), same(x[:0], False)[0], nothing(x)

    artifact = hl.export(function, "f64[n]")
    artifact.save(path := tmp_path / f"m.{suffix}")
    for run in (function, hl.jit(function), hl.load(path), hl.load(artifact.with_sizes(n=6))):
        found = hl.tree.map(lambda x: x.tolist(), run(X))
        assert hl.tree.leaves(found) == [0, 1, 2, *X, *X, True, 1.5]
    close(hl.grad(lambda x: function(x)[1][0].sum())(X), np.ones(6))


def test_a_loaded_model_with_a_composite_can_be_the_body_of_another():
    inner = hl.load(hl.export(scaled_tanh, "f64[n]"))
    outer = hl.composite("acme.scaled_tanh")(lambda x: inner(x) + 1)
    model = hl.load(hl.export(lambda x: outer(x.reshape(-1)), "f64[b,n]"))
    close(model(X.reshape(2, 3)), 2 * np.tanh(X) + 1)
    close(hl.vmap(outer)(X.reshape(2, 3)), 2 * np.tanh(X.reshape(2, 3)) + 1)


def test_a_positional_default_stays_a_plain_value():
    @hl.composite("acme.total")
    def total(x, axis=-1, shift=0.0):
        return x.sum(axis) + shift

    x = X.reshape(2, 3)
    close(total(x), x.sum(-1))
    close(total(x, shift=x[:, 0]), x.sum(-1) + x[:, 0])
    with pytest.raises(hl.TraceError, match=r"acme\.total cannot take"):
        total(x, 1, 2, 3)
