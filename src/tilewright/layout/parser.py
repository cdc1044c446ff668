"""Reads a `tile_distribution_encoding<...>` out of pasted C++, with the constants and aliases defined around it."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tilewright.layout.encoding import TileDistributionEncoding
from tilewright.layout.indices import LayoutError, below, brief, integer
from tilewright.layout.tokens import Source, Token

_T = TypeVar("_T")
_FIELDS = ("rs_lengths", "hs_lengthss", "ps_to_rhss_major", "ps_to_rhss_minor", "ys_to_rhs_major", "ys_to_rhs_minor")
_ENCODINGS = ("tile_distribution_encoding", "StaticTileDistributionEncoding")
_SEQUENCES, _TUPLES = ("sequence", "Sequence", "S"), ("tuple", "Tuple")
_LITERAL = re.compile(r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,63}|0[0-7]{0,21}|[1-9][0-9]{0,18})[uUlLzZ]{0,3}")


def _divide(a: int, b: int) -> int:
    """C++ rounds towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "<<": (1, lambda a, b: a << min(b, 64)),
    "+": (2, operator.add),
    "-": (2, operator.sub),
    "*": (3, operator.mul),
    "/": (3, _divide),
    "%": (3, lambda a, b: a - b * _divide(a, b)),
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "integer_divide_ceil": lambda a, b: _divide(a + b - 1, b),
}


class _Parser:
    def __init__(self, source: Source, variables: Mapping[str, int]) -> None:
        self.source, self.tokens, self.at = source, source.tokens, 0
        self.variables = {name: integer(f"variables[{brief(name)}]", value) for name, value in variables.items()}
        self.missing: dict[str, Token] = {}
        self.values: dict[tuple[int, object], Any] = {}
        # For each name, where each of its definitions starts, and whether that is a macro.
        self.definitions: dict[str, list[tuple[int, bool]]] = {}
        constant = False
        for at, token in enumerate(self.tokens[:-1]):
            constant = token.text in ("const", "constexpr", "using") or (constant and token.text not in ";{}")
            macro = at >= 2 and (self.tokens[at - 2].text, self.tokens[at - 1].text) == ("#", "define")
            if token.kind == "name" and (macro or (constant and self._assigned(at))):
                self.definitions.setdefault(token.text, []).append((at + 1 if macro else at + 2, macro))

    def _assigned(self, at: int) -> bool:
        return self.tokens[at + 1].text == "=" and self.tokens[at + 2].text != "="

    @property
    def token(self) -> Token:
        return self.tokens[self.at]

    def accept(self, text: str) -> bool:
        found = self.token.text == text
        self.at += found
        return found

    def unexpected(self, wanted: str) -> LayoutError:
        found = brief(self.token.text) if self.token.text else "the end of the text"
        return self.source.error(self.token, f"expected {wanted}, found {found}")

    def expect(self, text: str, why: str = "") -> None:
        if not self.accept(text):
            raise self.unexpected(f"'{text}'{why}")

    def name(self, wanted: str) -> str:
        """A name with its namespaces."""
        self.accept("typename")
        self.accept("::")
        text = ""
        while self.token.kind == "name":
            text += self.token.text
            self.at += 1
            if self.token.text not in ("::", "."):
                return text
            text += self.token.text
            self.at += 1
        raise self.unexpected(wanted)

    def defined(self, name: str, use: Token, read: Callable[[], _T]) -> _T | None:
        """What `read` makes of the definition that `use` sees, if the text has one."""
        short = name.rpartition("::")[2]
        found = [(at, macro) for at, macro in self.definitions.get(short, []) if self.tokens[at].start < use.start]
        if short == name:
            ends = self.source.scope_ends
            found = [d for d in found if d[1] or ends.get(self.tokens[d[0]].scope, use.start) >= use.start]
            found = [d for d in found if self.tokens[d[0]].scope == self.tokens[found[-1][0]].scope]
        else:
            found = [d for d in found if not d[1] and self._scope_name(d[0]) == name.split("::")[-2]]
        if len(found) > 1:
            lines = " and ".join(str(self.source.line(self.tokens[at])) for at, _ in found[:2])
            raise self.source.error(use, f"`{name}` is defined on both lines {lines}", "Give its value as a variable.")
        if not found:
            return None
        (start, macro), resume = found[0], self.at
        if (start, read) not in self.values:
            self.at = start
            self.values[start, read] = read()
            if macro:
                self._check_macro(start)
            elif self.token.text not in (";", ","):
                raise self.unexpected(f"';' after the value of `{name}` (or give it as a variable)")
            self.at = resume
        result: _T = self.values[start, read]
        return result

    def _check_macro(self, start: int) -> None:
        """A macro is pasted as text, so `2 + 2` would not stay one value. Accept only those that must."""
        body, last = self.tokens[start : self.at], self.tokens[self.at - 1]
        depths = [sum((t.text == "(") - (t.text == ")") for t in body[: i + 1]) for i in range(len(body))]
        loose = any(t.text in _OPERATORS and depth == 0 for t, depth in zip(body, depths, strict=True))
        if loose or (self.token.kind != "end" and self.source.line(self.token) == self.source.line(last)):
            raise self.source.error(body[0], "a macro must be one number or in parentheses", "Give it as a variable.")

    def _scope_name(self, at: int) -> str | None:
        """The name of the struct or namespace that holds a token."""
        brace = next((i for i in range(at, -1, -1) if self.tokens[i].start == self.tokens[at].scope), 0)
        return self.tokens[brace - 1].text if brace else None

    def listed(self, heads: tuple[str, ...], item: Callable[[], _T], again: Callable[[], list[_T]]) -> list[_T]:
        start, wanted = self.at, f"{heads[0]}<...>"
        name = self.name(wanted)
        if name.rpartition("::")[2] not in heads or not self.accept("<"):
            if (alias := self.defined(name, self.tokens[start], again)) is not None:
                return alias
            if name.rpartition("::")[2] in heads:
                raise self.unexpected("'<'")
            raise self.source.error(self.tokens[start], f"expected {wanted}, found {brief(name)}")
        values: list[_T] = []
        while not self.accept(">"):
            if values and not self.accept(","):
                raise self.unexpected("',' or '>'")
            values.append(item())
        return values

    def sequence(self) -> list[int]:
        return self.listed(_SEQUENCES, self.expression, self.sequence)

    def sequences(self) -> list[list[int]]:
        return self.listed(_TUPLES, self.sequence, self.sequences)

    def expression(self, level: int = 1) -> int:
        value = self.operand()
        while (token := self.token).text in _OPERATORS and _OPERATORS[token.text][0] >= level:
            self.at += 1
            precedence, function = _OPERATORS[token.text]
            value = self.computed(token, function, value, self.expression(precedence + 1))
        return value

    def computed(self, token: Token, function: Callable[[int, int], int], a: int, b: int) -> int:
        try:
            if abs(value := function(a, b)) < 1 << 63:
                return value
        except (ZeroDivisionError, ValueError):
            pass
        raise self.source.error(token, f"`{token.text}` of {brief(a)} and {brief(b)} has no 64-bit value")

    def operand(self) -> int:
        token = self.token
        if self.accept("-") or self.accept("+"):
            return -self.operand() if token.text == "-" else self.operand()
        if self.accept("("):
            value = self.expression()
            self.expect(")")
            return value
        if token.kind == "number":
            if not (match := _LITERAL.fullmatch(token.text.replace("'", ""))):
                raise self.unexpected("a 64-bit integer")
            self.at += 1
            return int(match[1], 8 if match[1][0] == "0" and match[1].isdigit() else 0)
        name = self.name("a number or a constant")
        short = name.rpartition("::")[2]
        if short in ("number", "Number") and self.accept("<"):
            value = self.expression()
            self.expect(">")
            if self.accept("{"):
                self.expect("}")
            return value
        if self.accept("("):
            if short in _FUNCTIONS:
                a = self.expression()
                self.expect(",")
                value = self.computed(token, _FUNCTIONS[short], a, self.expression())
                self.expect(")")
                return value
            if not self.accept(")"):
                raise self.source.error(token, f"cannot evaluate `{name}(...)`", "Give the constant as a variable.")
        return self.constant(name, token)

    def constant(self, name: str, token: Token) -> int:
        for key in (name, f"{name}()", name.rpartition("::")[2]):
            if key in self.variables:
                return self.variables[key]
        if (value := self.defined(name, token, self.expression)) is None:
            self.missing.setdefault(name, token)
        return 1 if value is None else value

    def encoding(self, start: int) -> TileDistributionEncoding:
        self.at = start + 2
        arguments: list[Any] = []
        try:
            for field in _FIELDS:
                if arguments:
                    self.expect(",", f" and then {field}, argument {len(arguments) + 1} of 6")
                arguments.append(self.sequences() if "ss" in field else self.sequence())
            self.expect(">", " after the sixth argument")
        except RecursionError:
            raise self.source.error(
                self.tokens[start], "this encoding or its constants are nested too deeply"
            ) from None
        except LayoutError:
            # With a constant missing, later faults may be mere consequences.
            if not self.missing:
                raise
        if self.missing:
            names = ", ".join(f"`{name}`" for name in list(self.missing)[:20])
            hint = "Give each as a variable: variables={NAME: VALUE} in Python, -D NAME=VALUE on the command line."
            raise self.source.error(next(iter(self.missing.values())), f"no value for {names}", hint)
        try:
            return TileDistributionEncoding(*arguments)
        except LayoutError as error:
            raise self.source.error(self.tokens[start], error.message) from None


def parse_encoding(
    text: str | bytes, variables: Mapping[str, int] | None = None, *, index: int | None = None, name: str = "<text>"
) -> TileDistributionEncoding:
    """The encoding in a piece of C++. `variables` come before the text's own constants.

    If the text holds several encodings, `index` chooses one, counting from 0. Errors call the text `name`.
    """
    source = Source(text, name)
    tokens = source.tokens
    starts = [i for i, token in enumerate(tokens) if token.text in _ENCODINGS and tokens[i + 1].text == "<"]
    if not starts:
        why = "" if len(tokens) > 1 else ": it holds no code"
        raise LayoutError(f"found no `tile_distribution_encoding<...>` in {name}{why}")
    if index is None and len(starts) > 1:
        lines = ", ".join(str(source.line(tokens[start])) for start in starts[:20])
        hint = f"Choose one with an index from 0 to {len(starts) - 1}."
        raise LayoutError(f"{name} holds {len(starts)} encodings, on lines {lines}", hint=hint)
    return _Parser(source, variables or {}).encoding(starts[below("index", index or 0, len(starts))])
