import re

import pytest

import hostler as hl
from hostler import nn

IMAGE, HEADS = "f32[2,6,5,5]", "f32[2,5,4,8]"
SHAPE, DTYPE, ARGUMENT = hl.ShapeError, hl.DTypeError, hl.ArgumentError


def step(weights, gradients):
    optimizer = hl.optim.adamw(0.1)
    return optimizer.update(weights, gradients, optimizer.init(weights))


BAD = [
    (
        lambda x, w: nn.conv(x, w, groups=4),
        [IMAGE, "f32[4,2,3,3]"],
        SHAPE,
        "4 'groups'.* 6 channels of 'x'",
    ),
    (
        lambda x, w: nn.conv(x, w, groups=3),
        [IMAGE, "f32[4,2,3,3]"],
        SHAPE,
        "3 'groups'.* 4 output .* 'w'",
    ),
    (lambda x, w: nn.conv(x, w), [IMAGE, "f32[4,2,3,3]"], SHAPE, "'w'.* takes 2 .*'x'.* has 6"),
    (lambda x, w: nn.conv(x, w), [IMAGE, "f32[4,6,3]"], SHAPE, "'w'.* 3 axes.* 4"),
    (
        lambda x, w: nn.conv(x, w, dilation=3),
        [IMAGE, "f32[4,6,3,3]"],
        SHAPE,
        "'w'.* spans 7.* only 5",
    ),
    (lambda x, b: nn.conv(x, x, bias=b), [IMAGE, "f32[3]"], SHAPE, r"'bias'.*\[3\].*\[2\]"),
    (lambda x: nn.conv(x, x, stride=0), [IMAGE], ARGUMENT, "'stride'.* at least 1"),
    (lambda x: nn.conv(x, x, stride=(1, 1, 1)), [IMAGE], SHAPE, "2 axes.*'stride' has 3"),
    (lambda x: nn.conv(x, x, padding="full"), [IMAGE], ARGUMENT, "'padding'.*'full'"),
    (lambda x: nn.conv(x, x), ["c64[1,1,3]"], DTYPE, "real operands"),
    (lambda x: nn.conv_transpose(x, x), [IMAGE], SHAPE, "'w'.* takes 2 .* has 6"),
    (
        lambda x: nn.conv_transpose(x, x, output_padding=1),
        ["f32[2,2,3]"],
        ARGUMENT,
        "'output_padding'",
    ),
    (
        lambda x: nn.conv_input_gradient(x, x, x.shape),
        [IMAGE],
        SHAPE,
        r"'gradient'.*\[2, 2, 1, 1\]",
    ),
    (lambda x: nn.max_pool(x, 6), [IMAGE], SHAPE, "'window'.* spans 6.* only 5"),
    (lambda x: nn.avg_pool(x, 9, 1, ceil_mode=True), [IMAGE], SHAPE, "'window'.* spans 9.* only 5"),
    (lambda x: nn.max_pool(x, 2, padding=2), [IMAGE], SHAPE, "'padding'.* 0 to 1"),
    (lambda x: nn.max_pool(x, 2.0), [IMAGE], DTYPE, "'window'.* is an int"),
    (lambda x: nn.max_pool(x, 2), ["f32[4,4]"], SHAPE, r"\[batch, channels"),
    (lambda x, w: nn.linear(x, w), [IMAGE, "f32[4,3]"], SHAPE, "'w'.* takes 4 .*'x'.* has 5"),
    (lambda x, b: nn.linear(x, x, b), ["f32[3,3]", "f32[4]"], SHAPE, r"'b'.*\[4\].* 3 outputs"),
    (lambda x: nn.linear(x, x, activation="swish"), ["f32[3,3]"], ARGUMENT, "'silu', not 'swish'"),
    (
        lambda q, k: nn.attention(q, k, k),
        [HEADS, "f32[2,5,3,8]"],
        SHAPE,
        "3 heads of 'k'.* 4 heads",
    ),
    (
        lambda q, k: nn.attention(q, k, k),
        [HEADS, "f32[2,5,4,7]"],
        SHAPE,
        "width.*'q'.*'k'.*8 is not 7",
    ),
    (lambda q: nn.attention(q, q, q), ["f32[5,8]"], SHAPE, r"'q' as \[batch, sequence"),
    (lambda q, m: nn.attention(q, q, q, m), [HEADS, "bool[5,4]"], SHAPE, r"'mask'.*\(2, 4, 5, 5\)"),
    (lambda q, m: nn.attention(q, q, q, m), [HEADS, "f32[5,5]"], DTYPE, "'mask'.* is bool"),
    (
        lambda x, w: nn.rnn_scan(x, w),
        ["f32[2,7,3]", "f32[3,4]"],
        SHAPE,
        r"'weight_hh'.*4\].*\[3, 3\]",
    ),
    (
        lambda x, h: nn.rnn_cell(x, h, x),
        ["f32[3,3]", "f32[2,3]"],
        SHAPE,
        r"'hidden'.*\[2,3\].*\[3, 3\]",
    ),
    (lambda x, b: nn.rnn_cell(x, x, x, b), ["f32[3,3]", "f32[2]"], SHAPE, r"'bias'.*\[2\].*\[3\]"),
    (lambda x: nn.lstm_scan(x, x), ["f32[2,7,6]"], SHAPE, "'gates'.* 4 equal parts"),
    (lambda x, w: nn.layer_norm(x, w), [IMAGE, "f32[6]"], SHAPE, r"'weight'.*\[6\].*\[5\]"),
    (lambda x, m: nn.batch_norm(x, m, m), [IMAGE, "f32[5]"], SHAPE, r"'mean'.*\[5\].*\[6\]"),
    (lambda x: nn.linear(x, None, x), ["f32[3,3]"], DTYPE, "None where it needs an array"),
    (lambda x: nn.group_norm(x, 4), [IMAGE], SHAPE, "4 'groups'.* 6 channels"),
    (lambda x, y: nn.cross_entropy(x, y), ["f32[4,3]", "i32[3]"], SHAPE, r"'labels'.*\[3\].*\[4\]"),
    (lambda x: nn.softmax(x, where=x), [IMAGE], DTYPE, "'where'.* is bool"),
    (lambda x: nn.one_hot(x, 3), [IMAGE], DTYPE, "takes integers"),
    (lambda x: nn.dropout(hl.random.key(0), x, 1.5), [IMAGE], ARGUMENT, "'rate'.* 0 to 1"),
    (
        lambda x: step({"w": x}, {"w": x[0]}),
        ["f32[2,3]"],
        SHAPE,
        r"\['w'\].*\[2,3\].*gradient.*\[3\]",
    ),
    (lambda x: step({"w": x}, [x]), ["f32[2]"], SHAPE, "that of the gradients"),
    (lambda x: step([x], [x]), ["i32[2]"], DTYPE, "updates floats"),
]


@pytest.mark.parametrize(("function", "specs", "error", "words"), BAD, ids=[row[3] for row in BAD])
def test_the_error_names_the_argument_the_sizes_and_the_line(function, specs, error, words):
    with pytest.raises(error) as caught:
        hl.trace(function, *specs)
    assert re.search(words, caught.value.message)
    assert "test_bad_input.py" in str(caught.value)


def test_a_window_too_large_for_a_symbolic_size_fails_at_the_call():
    model = hl.load(hl.export(lambda x: nn.max_pool(x, 3, 2), "f32[1,1,n]"))
    with pytest.raises(hl.ShapeError, match="3 is more than 2"):
        model(hl.zeros((1, 1, 2)))
