"""Trees of arrays, as `hl.tree`: tuples, lists, dicts, named tuples and dataclasses, nested."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from hostler.errors import user_facing
from hostler.runtime import trees

__all__ = ["flatten", "leaves", "map", "unflatten"]


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, with those of a dict in the order of its sorted keys, and the structure."""
    return trees.flatten(tree)


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    """The tree of a structure from `flatten`, with these leaves."""
    return structure.unflatten(leaves)


def leaves(tree: Any) -> list[Any]:
    """The leaves, in the order of `flatten`."""
    return trees.leaves(tree)


@user_facing
def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of `function(leaf, *other_leaves)`, over trees of one structure."""
    return trees.map_leaves(function, tree, *others)
