"""Text to a syntax tree, and errors that point into the text."""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import lark

from hostler.errors import Error, ParseError
from hostler.location import UNKNOWN, Location

MAX_BRACKETS = 100
# Python itself refuses to read a much longer integer.
MAX_DIGITS = 1000

_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|#[^\n]*|([(\[{])|([)\]}])')
_OPERATORS = {"PLUS", "TIMES", "BITWISE", "COMPARE"}
_WORDS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "$END": "the end"}


class Syntax(NamedTuple):
    """A rule of the grammar with its parts, or a token with its text as `parts`."""

    kind: str
    parts: Any
    # The offset of its first token, or None if it has none.
    start: int | None
    line: int


class _Trees:
    """Lark calls the method that is named after each rule or token as it goes."""

    def __getattr__(self, kind: str) -> Any:
        if kind.startswith("_") or kind.isupper():
            raise AttributeError(kind)
        return functools.partial(_tree, str(kind))


def _tree(kind: str, children: list[Any]) -> Syntax:
    parts = [
        Syntax(x.type, x.value, x.start_pos, x.line or 0) if isinstance(x, lark.Token) else x
        for x in children
    ]
    if kind == "chain" and len(parts) == 1:
        return parts[0]
    first = next((part for part in parts if part is not None), None)
    return Syntax(kind, parts, first.start if first else None, first.line if first else 0)


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark.open("hir.lark", rel_to=__file__, parser="lalr", transformer=_Trees())


class Source:
    """The text of a program, and the name that messages give it."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.name = name

    def tree(self) -> Syntax:
        depth = 0
        for found in _BRACKETS.finditer(self.text):
            depth += bool(found[1]) - bool(found[2])
            if depth > MAX_BRACKETS:
                raise self.error(found.start(), f"brackets nest more than {MAX_BRACKETS} deep")
        try:
            return _parser().parse(self.text)  # type: ignore[return-value]
        except lark.UnexpectedInput as error:
            raise self._unexpected(error) from None

    def _unexpected(self, error: Any) -> ParseError:
        token = getattr(error, "token", None)
        if token is not None and token.type == "$END":
            offset, found = len(self.text.rstrip()), "the end"
        elif token is not None:
            offset, found = token.start_pos, repr(token.value[:30])
        else:
            offset, found = error.pos_in_stream, repr(error.char)
            found = "a string that does not end" if error.char == '"' else found
        return self.error(offset, f"expected {_in_words(_acceptable(error))}, and found {found}")

    def location(self, syntax: Syntax) -> Location:
        return Location(self.name, syntax.line)

    def error(self, where: Syntax | int, message: str, *notes: str) -> ParseError:
        offset = where if isinstance(where, int) else where.start or 0
        begin = self.text.rfind("\n", 0, offset) + 1
        line, column = self.text.count("\n", 0, offset) + 1, offset - begin + 1
        begin = max(begin, offset - 80)
        shown = self.text[begin : offset + 60].split("\n")[0]
        shown = "".join(char if char.isprintable() else " " for char in shown)
        caret = " " * (offset - begin) + "^"
        headline = f"{self.name}:{line}:{column}: {message}"
        return ParseError(headline, shown, caret, *notes, location=UNKNOWN)

    @contextlib.contextmanager
    def blaming(self, syntax: Syntax) -> Iterator[None]:
        """Points an error of the IR, such as a type rule's, at this part of the text."""
        try:
            yield
        except Error as error:
            if isinstance(error, ParseError) and error.location is UNKNOWN:
                raise
            raise self.error(syntax, error.message, *error.notes) from None

    def number(self, syntax: Syntax) -> int | float:
        text = syntax.parts.lower()
        if len(text) > MAX_DIGITS:
            raise self.error(syntax, f"a number has more than {MAX_DIGITS} digits")
        if text.startswith("0x"):
            return int(text, 16)
        return int(text) if text.isdigit() else float(text)


def _acceptable(error: Any) -> set[str]:
    # The parser's table merges states, so its own list may hold what cannot come here.
    exact = error.interactive_parser
    state = exact.parser_state
    listed = [name for name in exact.choices() if name.isupper()]
    return {name for name in listed if _shifts(state, name)}


def _shifts(state: Any, terminal: str) -> bool:
    table, stack = state.parse_conf.states, list(state.state_stack)
    while terminal in table[stack[-1]]:
        action, rule = table[stack[-1]][terminal]
        if action is lark.parsers.lalr_analysis.Shift:
            return True
        del stack[len(stack) - len(rule.expansion) :]
        stack.append(table[stack[-1]][rule.origin.name][1])
        if stack[-1] == state.parse_conf.end_state:
            return True
    return False


def _in_words(terminals: set[str]) -> str:
    words = []
    if "NUMBER" in terminals and "TILDE" in terminals:
        words.append("a value")
        terminals = terminals - {
            "NAME",
            "NUMBER",
            "STRING",
            "DEF",
            "LPAR",
            "LSQB",
            "MINUS",
            "TILDE",
        }
    if "PLUS" in terminals:
        words.append("an operator")
        terminals = terminals - _OPERATORS - {"MINUS"}
    patterns = {terminal.name: terminal.pattern.value for terminal in _parser().terminals}
    words = sorted(_WORDS.get(name) or repr(patterns[name]) for name in terminals) + words
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def suggestion(name: str, choices: Iterable[str]) -> list[str]:
    """A note for a misspelled name."""
    close = difflib.get_close_matches(name.lower()[:100], list(choices)[:2000], 1)
    return [f"did you mean {match}?" for match in close]
