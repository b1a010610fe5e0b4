"""`.hir` as people write it, and its errors."""

import codecs
import html
import re

import numpy as np
import pytest

import hostler as hl

PROGRAM = """# Newton's method for square roots, after a dense layer.
def step(guess: f32[n,2], x: f32[n,2]) {
  return (guess + x / guess) * 0.5
}

def main(x: f32[n,3]) where 1 <= n {
  w = f32[3,2]([[1, 0], [0, 1], [1e0, .5]])
  x = max(abs(-x @ w), 1)   # a name may be given again
  _, root, _ = while(i32[](0), x, x,
    condition=def(i: i32[], guess: f32[n,2], x: f32[n,2]) { return i < 20 },
    body=def(i: i32[], guess: f32[n,2], x: f32[n,2]) { return i + 1, step(guess, x), x },
  )
  total: f32[2] = reduce_sum(root, axes=[0]);
  return select(root > 2, root, -inf), total
}
"""
X = np.array([[4, 7, 5], [0, 0, 0]], np.float32)


def test_a_program_written_by_hand_runs():
    root = np.sqrt(np.maximum(abs(X @ [[1, 0], [0, 1], [1, 0.5]]), 1))
    picked, total = hl.parse(PROGRAM)(X)
    np.testing.assert_allclose(picked, np.where(root > 2, root, -np.inf), rtol=1e-6)
    np.testing.assert_allclose(total, root.sum(0), rtol=1e-6)


def test_a_file_as_any_editor_saves_it_is_the_same_program(tmp_path):
    path = tmp_path / "m.hir"
    for text in (PROGRAM.replace("\n", "\r\n"), PROGRAM.replace("\n", "\r").replace(" ", "\t")):
        path.write_bytes(codecs.BOM_UTF8 + text.replace("f32", "F32").encode())
        assert hl.parse(path) == hl.parse(PROGRAM)
    assert '"m.hir":8:' in hl.export(hl.parse(path)).mlir()
    path.write_text(PROGRAM, "utf-16")
    with pytest.raises(hl.ParseError, match="UTF-8"):
        hl.parse(path)


# `$` marks where the caret must point.
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = add(x $x)", "expected '(', ')', ',', '=', '[' or an operator, and found 'x'"),
        ("y = $)", "expected a value, and found ')'"),
        ("y = x $? 2", "and found '?'"),
        ('y = sin(x, a=$"open)', "a string that does not end"),
        ("y = $tanhh(x)", "did you mean tanh?"),
        ("y = $SIN(x)", "did you mean sin?"),
        ("y = sin($z)", "z is not defined"),
        ("y = $add(x, i)", "add needs one dtype, and got f32[3] and i32[3]"),
        ("y = x $+ f32[2](1)", "add needs one shape"),
        ("y = $add(x)", "expected the operands (x, y)"),
        ("y = $transpose(x)", "expected the attribute permutation="),
        ("y = transpose(x, $axes=[0])", "(permutation), and found axes"),
        ("y = transpose(x, permutation=$0)", "expected a list"),
        ("y = transpose(x, permutation=[$0.5])", "expected an integer"),
        ("y: $f32[4] = sin(x)", "expected f32[3], and found f32[4]"),
        ("$y, z = sin(x)", "expected 1 names"),
        ("y = $f33[](1)", "expected a dtype"),
        ("y = f32[2]($[1, 2, 3])", "expected a list of 2 items"),
        ("y = i8[]($200)", "expected -128 to 127"),
        ("y = i + $0.5", "expected an integer for i32"),
        ("y = f16[]($1e9)", "within the range of f16"),
        ("y = f8e4m3fn[]($inf)", "within the range of f8e4m3fn"),
        ("y = $f32[99999999999](1)", "at most 4096 elements"),
        ("y = $1 + 2", "give it a type"),
        ("y = reshape(x, shape=[$k])", "expected a size that a parameter has, and found k"),
        ("y = cond(x, branches=[$later])", "the name of an earlier def"),
        ("y = map(x, count=1, body=def(e: f32[]) { return $x })", "sees only its own parameters"),
    ],
)
def test_an_error_gives_file_line_column_caret_and_expectation(line, message):
    text = f"def main(x: f32[3], i: i32[3]) {{\n{line.replace('$', '')}\nreturn x }}"
    with pytest.raises(hl.ParseError) as caught:
        hl.parse(text, filename="m.hir")
    headline, shown, caret, *_ = str(caught.value).split("\n  ")
    assert headline.startswith(f"m.hir:2:{line.index('$') + 1}: ")
    assert (shown, caret) == (line.replace("$", ""), " " * line.index("$") + "^")
    assert message in str(caught.value)


CHAIN_OF_DEFS = "def f0() { return }" + "".join(
    f"def f{n + 1}() {{ f{n}() return }}" for n in range(5000)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected 'def', and found the end"),
        ("def main() {", "expected 'return' or a name, and found the end"),
        ("def main(x: f32[]) { return " + "(" * 1_000_000, "nest more than 100 deep"),
        (CHAIN_OF_DEFS, "nest more than 64 deep"),
        ("def main() { return i64[](" + "9" * 100_000 + ") }", "more than 1000 digits"),
        (f"def main(x: f32[{'*'.join(f'(a{n}+1)' for n in range(99))}]) {{ return }}", "64 terms"),
        ("def main(x: f32[a*b]) { return }", "cannot be read off the arguments"),
        ("def main(x: f32[n]) where 5 <= n <= 2 { return }", "the bounds of n"),
    ],
    ids=range(8),
)
def test_text_past_a_limit_is_refused(text, message):
    with pytest.raises(hl.ParseError, match=re.escape(message)):
        hl.parse(text)


def test_a_long_sum_is_not_deep():
    assert len(hl.parse("def main(x: f32[]) { return x" + " + x" * 3000 + " }").nodes) == 3000


def test_a_drawing_has_each_op_and_region_and_keeps_names_as_text():
    name = '"]; evil [label="<script>\\'
    graph = hl.trace(lambda tree: hl.cond(True, hl.sin, hl.cos, tree[name]), {name: "f32[3]"})
    outside_strings = re.sub(r'"(?:[^"\\]|\\.)*"', "", dot := graph.to_dot())
    assert "evil" in dot and "evil" not in outside_strings
    assert '"sin\\n' in dot and '"cos\\n' in dot and dot.count("subgraph") == 2
    page = hl.parse('def main() { call(function="<script>", body=def() { return }) return }')
    assert "<script>" not in page._repr_html_()
    assert html.escape(str(page)) in page._repr_html_()
