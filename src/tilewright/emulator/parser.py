"""PTX text to entries, each a list of instructions with their source lines."""

from __future__ import annotations

import linecache
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.emulator.faults import UnsupportedPtx
from tilewright.emulator.formats import TYPES, UNSIGNED, storage
from tilewright.errors import Span


class Register(NamedTuple):
    name: str
    type: str


@dataclass(frozen=True, slots=True)
class Address:
    base: Operand
    offset: int


Operand: TypeAlias = "Register | Address | list[Operand] | str"
"""A string is a number, a special register or the name of a variable or label. A list is a vector or a pair."""


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | None
    negated: bool
    span: Span
    text: str

    def refusal(self) -> UnsupportedPtx:
        return UnsupportedPtx(f"the emulator does not know the instruction `{self.text[:120]}`", self.span)


@dataclass(frozen=True, slots=True)
class Variable:
    """A size of zero in shared memory means the dynamic part."""

    name: str
    space: str
    size: int
    alignment: int
    initial: bytes = b""


@dataclass
class Entry:
    name: str
    variables: list[Variable]
    parameters: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)
    max_threads: int | None = None
    required_block: tuple[int, ...] | None = None


_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+(?:"(?:[^"\\\n]|\\.)*"\s+)?"((?:[^"\\\n]|\\.)*)".*$', re.MULTILINE)
_TOP = re.compile(
    r"\s*(?:\.(?:version|target|address_size)\b[^\n]*|\.section\b[^{]*\{[^}]*\}|\.pragma[^;]*;"
    r"|(?:\.(?:visible|weak)\s+)?\.entry\s+(?P<entry>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<limits>[^{]*)\{"
    r"|(?:\.(?:visible|weak|extern)\s+)?(?P<variable>\.(?:shared|global|const)\b[^;]*);)"
)
_INNER = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)"
)
_VARIABLE = re.compile(
    r"\.(?P<space>\w+)\s+(?:\.align\s+(?P<align>\d+)\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)\s*(?P<shape>(?:\[\d*\])*)\s*(?:=(?P<initial>.*))?",
    re.DOTALL,
)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_ADDRESS = re.compile(r"\[\s*([^+\s\]]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_NUMBERED = re.compile(r"(.*?)(\d+)")


def number(text: str, name: str) -> int | None:
    """The bits of a literal in an instruction of the named type, or None if the text is no literal."""
    if not text[:1].isdigit() and text[:1] != "-":
        return None
    if text[:2] in ("0f", "0F", "0d", "0D"):
        bits, written = int(text[2:], 16), "f32" if text[1] in "fF" else "f64"
        if name not in ("f32", "f64") or name == written:
            return bits
        value = float(np.array(bits, storage(written)).view(TYPES[written]))
    elif "." in text:
        value = float(text)
    else:
        return int(text.removesuffix("U"), 0) % (1 << 8 * TYPES[name].itemsize)
    return int(np.array(value, TYPES[name]).view(storage(name)))


def _variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found or found["type"] not in TYPES:
        raise UnsupportedPtx(f"the emulator does not know the declaration `{text.strip()[:120]}`")
    width = TYPES[found["type"]].itemsize
    count = math.prod(int(size or 0) for size in re.findall(r"\[(\d*)\]", found["shape"]))
    values = [number(item, found["type"]) for item in re.findall(r"[^\s{},]+", found["initial"] or "")]
    if None in values:
        raise UnsupportedPtx(f"the emulator does not know the initial value of `{found['name']}`")
    initial = np.array(values, UNSIGNED[width]).tobytes()
    return Variable(found["name"], found["space"], width * count, int(found["align"] or width), initial)


class _Parser:
    def __init__(self, text: str, spans: Iterable[Span]) -> None:
        text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        self.files = {
            index: name.encode().decode("unicode_escape").encode("latin-1", "replace").decode(errors="replace")
            for index, name in _FILE.findall(text)
        }
        self.text = _FILE.sub(lambda found: "\n" * found[0].count("\n"), text).rstrip()
        self.spans = {(span.file, span.line): span for span in spans}
        self.position = 0
        self.registers: dict[str, str] = {}

    def entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        variables: list[Variable] = []
        while self.position < len(self.text):
            found = self.take(_TOP)
            if found["variable"]:
                variables.append(_variable(found["variable"]))
            elif found["entry"]:
                entry = entries[found["entry"]] = Entry(found["entry"], [])
                entry.parameters = [_variable(part) for part in (found["parameters"] or "").split(",") if part.strip()]
                for directive, sizes in re.findall(r"\.(maxntid|reqntid)\s+([\d,\s]+)", found["limits"]):
                    block = (*map(int, sizes.split(",")), 1, 1)[:3]
                    entry.max_threads = math.prod(block)
                    entry.required_block = block if directive == "reqntid" else entry.required_block
                start = self.position
                self.body(entry)
                names = set(re.findall(r"[\w$]+", self.text[start : self.position])) if variables else set()
                entry.variables += [variable for variable in variables if variable.name in names]
        return entries

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.position)):
            rest = self.text[self.position :].strip().partition("\n")[0]
            raise UnsupportedPtx(
                f"the emulator cannot read the PTX at `{rest[:120]}`" if rest else "the PTX is cut off"
            )
        self.position = found.end()
        return found

    def body(self, entry: Entry) -> None:
        depth, label, span = 1, "", None
        counted, row = 0, 1
        self.registers = {}
        while depth:
            found = self.take(_INNER)
            if found["brace"]:
                depth += 1 if found["brace"] == "{" else -1
            elif found["label"]:
                entry.labels[label := found["label"]] = len(entry.instructions)
            elif found["line"]:
                span = self.span(self.files.get(found["file"], "<unknown>"), int(found["line"])) or span
            elif (text := " ".join(found["statement"].split())).startswith("."):
                self.declare(entry, text, label)
            elif text:
                if span is None:
                    row, counted = row + self.text.count("\n", counted, self.position), self.position
                entry.instructions.append(self.instruction(text, span or Span("<ptx>", row, text)))

    def span(self, file: str, line: int) -> Span | None:
        if line and (file, line) not in self.spans:
            self.spans[file, line] = Span(file, line, linecache.getline(file, line).strip())
        return self.spans[file, line] if line else None

    def declare(self, entry: Entry, text: str, label: str) -> None:
        if (found := re.fullmatch(r"\.reg ?\.(\w+) (.*)", text)) and found[1] in TYPES:
            for name in found[2].split(","):
                self.registers[re.sub(r"<\d+>", "<>", name.strip())] = found[1]
        elif text.startswith(".branchtargets"):
            entry.tables[label] = re.findall(r"[\w$]+", text)[1:]
        elif not text.startswith(".pragma"):
            entry.variables.append(_variable(text))

    def instruction(self, text: str, span: Span) -> Instruction:
        found = _INSTRUCTION.fullmatch(text)
        guard = self.operand(found[2]) if found and found[2] else None
        if not found or not isinstance(guard, Register | None):
            raise UnsupportedPtx(f"the emulator cannot read the instruction `{text[:120]}`", span)
        operands = tuple(map(self.operand, _OPERAND.findall(found[4])))
        return Instruction(found[3], operands, guard, bool(found[1]), span, text)

    def operand(self, text: str) -> Operand:
        if text[0] == "{" or "|" in text:
            return [self.operand(part) for part in re.findall(r"[^\s{},|]+", text)]
        if found := _ADDRESS.fullmatch(text):
            return Address(self.operand(found[1]), int(found[2] or "0", 0))
        numbered = _NUMBERED.fullmatch(text)
        declared = self.registers.get(text) or (numbered and self.registers.get(numbered[1] + "<>"))
        return Register(text, declared) if declared else text


def parse(text: str, spans: Iterable[Span] = ()) -> dict[str, Entry]:
    """`spans` gives the text of source lines that are in no file."""
    try:
        return _Parser(text, spans).entries()
    except UnsupportedPtx:
        raise
    except ValueError as error:
        raise UnsupportedPtx(f"the emulator cannot read the PTX: {error}") from None
