"""Recurrent layers, with PyTorch's weights and order of gates.

Each takes `gates`, the inputs already projected (`x @ weight_ih.T + bias_ih`), since that is one
large product for all steps. `weight_hh` is [gates, hidden], and `bias` is PyTorch's `bias_hh`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from hostler.dsl.nn.arguments import check_shape, floats
from hostler.errors import ShapeError
from hostler.ir import ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims, regions
from hostler.ir.graph import Value
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.transforms.expand.activations import widened

Values = list[Value]


class _Cell(NamedTuple):
    """`update(gates, recurrent gates, *state)` gives the next state, with the hidden part first."""

    gate_count: int
    state_names: tuple[str, ...]
    update: Callable[..., Values]


def _parts(x: Value, count: int) -> Values:
    width = x.shape[-1] // count
    return [prims.slice_axis(x, -1, part * width, (part + 1) * width) for part in range(count)]


def _sigmoid(x: Value) -> Value:
    return emit(ops.Logistic(), x)


def _gru(gates: Value, recurrent: Value, hidden: Value) -> Values:
    (reset, keep, new), (own_reset, own_keep, own_new) = _parts(gates, 3), _parts(recurrent, 3)
    candidate = prims.tanh(new + _sigmoid(reset + own_reset) * own_new)
    return [candidate + _sigmoid(keep + own_keep) * (hidden - candidate)]


def _lstm(gates: Value, recurrent: Value, hidden: Value, cell: Value) -> Values:
    write, keep, candidate, read = _parts(gates + recurrent, 4)
    cell = _sigmoid(keep) * cell + _sigmoid(write) * prims.tanh(candidate)
    return [_sigmoid(read) * prims.tanh(cell), cell]


_ELMAN = _Cell(1, ("hidden",), lambda gates, recurrent, hidden: [prims.tanh(gates + recurrent)])
_GRU = _Cell(3, ("hidden",), _gru)
_LSTM = _Cell(4, ("hidden", "cell"), _lstm)


class _Layer:
    """A cell with checked weights, and the state that it starts from."""

    def __init__(self, name: str, cell: _Cell, operands: list[Any], has_steps: bool) -> None:
        self.cell = cell
        self.gates, self.weight, self.bias, *state = floats(
            name, *operands, optional=len(operands) - 2
        )
        gates, weight = self.gates, self.weight
        if gates.rank < 1 + has_steps:
            layout = "[batch, steps, gates]" if has_steps else "[batch, gates]"
            raise ShapeError(f"the 'gates' of {name} are {layout}, not {gates.type}")
        total, count = gates.shape[-1], cell.gate_count
        if total % count != 0:
            raise ShapeError(
                f"the 'gates' of {name}, {gates.type}, do not make {count} equal parts"
            )
        why, shape = f"'gates' is {gates.type}", (*gates.shape[: -1 - has_steps], total // count)
        check_shape(name, "weight_hh", weight, (total, total // count), why)
        check_shape(name, "bias", self.bias, (total,), why)
        for role, given in zip(cell.state_names, state, strict=True):
            check_shape(name, role, given, shape, why)
        self.start = [given or prims.full(shape, 0, gates.dtype) for given in state]

    def step(self, gates: Value, state: Values) -> Values:
        product = ops.DotGeneral(((gates.rank - 1,), (1,)))
        recurrent = widened(emit(product, state[0], self.weight))
        if self.bias is not None:
            recurrent = recurrent + widened(self.bias)
        updated = self.cell.update(widened(gates), recurrent, *map(widened, state))
        return [prims.convert(x, gates.dtype) for x in updated]

    def scan(self, reverse: bool) -> tuple[Value, Values]:
        """Every hidden state, and the last state."""

        def body(state: Values, rows: Values) -> tuple[Values, Values]:
            state = self.step(rows[0], state)
            return state, state[:1]

        by_step = prims.move_axis(self.gates, -2, 0)
        last, (states,) = regions.scan(body, self.start, [by_step], by_step.shape[0], bool(reverse))
        return prims.move_axis(states, 0, -2), last


def _one_step(name: str, cell: _Cell, *operands: Any) -> Values:
    layer = _Layer(name, cell, list(operands), has_steps=False)
    return layer.step(layer.gates, layer.start)


@operation("gates", "hidden", "weight_hh", "bias")
def rnn_cell(
    gates: ArrayLike, hidden: ArrayLike, weight_hh: ArrayLike, bias: ArrayLike | None = None
) -> Value:
    """One Elman step: tanh(gates + hidden @ weight_hh.T + bias)."""
    return _one_step("rnn_cell", _ELMAN, gates, weight_hh, bias, hidden)[0]


@operation("gates", "weight_hh", "bias", "hidden")
def rnn_scan(
    gates: ArrayLike,
    weight_hh: ArrayLike,
    bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    *,
    reverse: bool = False,
) -> Value:
    """Every state of `rnn_cell` over gates [batch, steps, hidden], from `hidden` or from zeros."""
    return _Layer("rnn_scan", _ELMAN, [gates, weight_hh, bias, hidden], True).scan(reverse)[0]


@operation("gates", "hidden", "weight_hh", "bias")
def gru_cell(
    gates: ArrayLike, hidden: ArrayLike, weight_hh: ArrayLike, bias: ArrayLike | None = None
) -> Value:
    """One GRU step, for gates [batch, 3 hidden] in the order reset, update, new."""
    return _one_step("gru_cell", _GRU, gates, weight_hh, bias, hidden)[0]


@operation("gates", "weight_hh", "bias", "hidden")
def gru_scan(
    gates: ArrayLike,
    weight_hh: ArrayLike,
    bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    *,
    reverse: bool = False,
) -> Value:
    """Every state of `gru_cell` over gates [batch, steps, 3 hidden]."""
    return _Layer("gru_scan", _GRU, [gates, weight_hh, bias, hidden], True).scan(reverse)[0]


@operation("gates", "hidden", "cell", "weight_hh", "bias")
def lstm_cell(
    gates: ArrayLike,
    hidden: ArrayLike,
    cell: ArrayLike,
    weight_hh: ArrayLike,
    bias: ArrayLike | None = None,
) -> tuple[Value, ...]:
    """The next (hidden, cell), for gates [batch, 4 hidden]: input, forget, cell, output."""
    return tuple(_one_step("lstm_cell", _LSTM, gates, weight_hh, bias, hidden, cell))


@operation("gates", "weight_hh", "bias", "hidden", "cell")
def lstm_scan(
    gates: ArrayLike,
    weight_hh: ArrayLike,
    bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    *,
    reverse: bool = False,
) -> tuple[Value, tuple[Value, ...]]:
    """Every hidden state of `lstm_cell` over gates [batch, steps, 4 hidden], and the last pair."""
    operands = [gates, weight_hh, bias, hidden, cell]
    states, last = _Layer("lstm_scan", _LSTM, operands, True).scan(reverse)
    return states, tuple(last)
