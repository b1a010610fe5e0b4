"""Einstein summation, as a chain of pairwise products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostler.dsl.numpy.arguments import has_items
from hostler.dsl.numpy.manipulation import diagonal_of
from hostler.dsl.numpy.products import contract
from hostler.errors import ArgumentError, ShapeError, user_facing
from hostler.ir import dims, dtypes
from hostler.ir.dims import Size
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import Array, ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import promote, to_size

# What a symbolic size counts as when the order of the products is chosen.
_TYPICAL_SIZE = 64


class _Term(NamedTuple):
    """An operand with a label per axis: a letter's code, or -1, -2, ... for those under `...`."""

    value: Value
    labels: Sequence[Any]


def _labels(text: str, hidden: int) -> list[int]:
    before, dots, after = text.partition("...")
    if not all(letter.isalpha() for letter in before + after):
        raise ArgumentError(f"an einsum term has letters and at most one `...`, unlike {text!r}")
    return [*map(ord, before), *range(-hidden if dots else 0, 0), *map(ord, after)]


def _parse(subscripts: str, operands: list[Value]) -> tuple[list[_Term], list[int]]:
    inputs, arrow, output = re.sub(r"\s", "", subscripts).partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ArgumentError(
            f"einsum has {len(texts)} terms in {subscripts!r}, and {len(operands)} operands"
        )
    terms = [
        _Term(x, _labels(text, max(x.rank - len(text) + 3, 0)))
        for x, text in zip(operands, texts, strict=True)
    ]
    for (x, labels), text in zip(terms, texts, strict=True):
        if len(labels) != x.rank:
            raise ShapeError(f"the einsum term {text!r} does not fit the {x.rank} axes of {x.type}")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        return terms, sorted(label for label, count in counts.items() if label < 0 or count == 1)
    result = _labels(output, sum(label < 0 for label in counts))
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        raise ArgumentError(
            f"each letter in the result of {subscripts!r} must stand there once, and in an operand"
        )
    return terms, result


def _sizes(terms: list[_Term]) -> dict[int, Size]:
    sizes: dict[int, Size] = {}
    for x, labels in terms:
        own = dict(zip(labels, x.shape, strict=True))
        for label, size in zip(labels, x.shape, strict=True):
            other = own[label] if own[label] != size else sizes.get(label, 1)
            if own[label] != size or (size != other and 1 not in (size, other)):
                name = "..." if label < 0 else chr(label)
                types = ", ".join(str(term.value.type) for term in terms)
                raise ShapeError(
                    f"einsum cannot match the axis {name!r} of {types}: {other} is not {size}"
                )
            sizes[label] = other if size == 1 else size
    return sizes


def _distinct(term: _Term, sizes: dict[int, Size]) -> _Term:
    """The term without the axes that broadcast, and with a diagonal for each repeated label."""
    x, labels = term
    kept = [axis for axis, label in enumerate(labels) if x.shape[axis] == sizes[label]]
    x, labels = prims.reshape(x, [x.shape[a] for a in kept]), [labels[a] for a in kept]
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x = diagonal_of(x, first, second)
        labels = [*(one for a, one in enumerate(labels) if a not in (first, second)), repeated[0]]
    return _Term(x, labels)


def _summed(term: _Term, needed: Sequence[Any]) -> _Term:
    fold = prims.reduce_any if term.value.dtype == dtypes.bool_ else prims.reduce_sum
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(fold(term.value, axes), [label for label in term.labels if label in needed])


def _order(terms: list[_Term], result: list[int], sizes: dict[int, Size]) -> list[tuple[int, ...]]:
    """Which terms to take out at each step. Their product goes to the end of the list."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    import opt_einsum

    guesses = {
        label: max(dims.substitute(size, {s.name: _TYPICAL_SIZE for s in dims.symbols_of(size)}), 1)
        for label, size in sizes.items()
    }
    inputs = [frozenset(term.labels) for term in terms]
    return list(opt_einsum.paths.auto(inputs, frozenset(result), guesses))


@operation(lists="operands")
def _einsum(subscripts: str, operands: Sequence[ArrayLike]) -> Value:
    terms, result = _parse(subscripts, promote(*operands))
    sizes = _sizes(terms)
    terms = [_distinct(term, sizes) for term in terms]
    for step in _order(terms, result, sizes):
        product, *waiting = [terms[index] for index in sorted(step)]
        terms = [term for index, term in enumerate(terms) if index not in step]
        while waiting:
            factor = waiting.pop(0)
            needed = [*result, *(label for term in terms + waiting for label in term.labels)]
            left = _summed(product, [*needed, *factor.labels])
            product = _Term(*contract(*left, *_summed(factor, [*needed, *left.labels]), needed))
        terms.append(product)
    value, labels = _summed(terms[0], result)
    return prims.transpose(value, map(labels.index, result))


def _spelled(labels: Sequence[Any]) -> str:
    if not has_items(labels) or not all(n is Ellipsis or 0 <= to_size(n) < 2**14 for n in labels):
        raise ArgumentError(f"einsum labels axes with a list of small ints from 0, not {labels!r}")
    # A long run of code points that are all letters, in the order of the numbers.
    return "".join("..." if n is Ellipsis else chr(0x4E00 + int(to_size(n))) for n in labels)


@user_facing
def einsum(subscripts: Any, /, *operands: Any, optimize: Any = True) -> Array:
    """NumPy's Einstein summation, with letters or with a list of ints after each operand.

    opt_einsum always chooses the order of the products, whatever `optimize` says.
    """
    if not operands:
        raise ArgumentError("einsum needs at least one operand")
    if isinstance(subscripts, str):
        return _einsum(subscripts, list(operands))
    given = [subscripts, *operands]
    result = "->" + _spelled(given.pop()) if len(given) % 2 else ""
    return _einsum(",".join(map(_spelled, given[1::2])) + result, given[::2])
