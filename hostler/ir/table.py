"""A table of rules by op class. Each concern keeps its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from hostler.ir.ops.base import Op

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class RuleTable(dict[type[Op], Rule]):
    def rule(self, *classes: type[Op]) -> Callable[[R], R]:
        """Enters the decorated function for these classes, and for the ops derived from them."""

        def enter(function: R) -> R:
            self.update(dict.fromkeys(classes, function))
            return function

        return enter

    def find(self, op_class: type[Op]) -> Rule | None:
        """The rule of the class, or of its nearest base that has one."""
        for base in op_class.__mro__:
            if base in self:
                return self[base]
        return None
