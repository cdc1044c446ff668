"""What the rules share: the schedule being built, the machine, and ways to look at loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from tilewright.analysis.accesses import accesses
from tilewright.autoschedule.knobs import Knobs
from tilewright.errors import ScheduleError
from tilewright.hardware import Target
from tilewright.ir import dtypes
from tilewright.ir.cursor import Cursor, blocks, find_block, find_loop
from tilewright.ir.exits import is_while
from tilewright.ir.expr import ONE, Binary, Buffer, Const, Expr, Var
from tilewright.ir.interpreter import evaluate
from tilewright.ir.linear import linear
from tilewright.ir.stmt import Block, For, PrimFunc, Stmt, variables, walk
from tilewright.ir.work import cost_of
from tilewright.schedule import Schedule
from tilewright.schedule.common import own_nest
from tilewright.schedule.trace import LoopHandle

Pattern = Literal["fixed", "contiguous", "scattered"]
ASSUMED_SIZE = 1024
WHILE_TRIPS = 32
_NARROWEST_PANEL, _WIDEST_GROUP = 4, 8
MAX_DEPTH = 10
"""A proof about a nest costs steeply more with each loop, so the general rule moves or tries only this many."""
MAX_BLOCKS = 1024
"""Each step of a schedule takes time in proportion to the function, so the rules take on only this many blocks."""
_LOOKUPS_BEFORE_INDEXING = 8


def group_width(indices: Sequence[Expr]) -> int:
    match indices[-2:]:
        case [Binary("floormod", Var() as a, Const()), Binary("floormod", Var() as b, Const(width))] if a is not b:
            return width if width <= _WIDEST_GROUP else 0
    return 0


def free_sizes(func: PrimFunc) -> Set[Var]:
    """The symbols that no assumption bounds."""
    return func.constants - variables(*func.assumptions)


def block_names(stmt: Stmt) -> list[str]:
    return [each.name for each in walk((stmt,)) if isinstance(each, Block)]


def panel_width(indices: Sequence[Expr], var: Var) -> int:
    """For an element of a packed buffer, such as `W[j // 16, k, j % 16]`, the 16. Otherwise 0.

    The operands of a dot-product instruction lie in groups, as in `W[j // 16, k // 4, j % 16, k % 4]`.
    """
    indices = indices[:-1] if group_width(indices) else indices
    match indices[-1:]:
        case [Binary("floormod", inner, Const(width))] if inner is var and width >= _NARROWEST_PANEL:
            others = [index for index in indices[:-1] if var in variables(index)]
            return width if others == [Binary("floordiv", var, Const(width), dtypes.INDEX)] else 0
    return 0


def pattern(indices: Sequence[Expr], var: Var) -> Pattern:
    """How an access moves through a row-major buffer as a variable counts."""
    using = [axis for axis, index in enumerate(indices) if var in variables(index)]
    if not using:
        return "fixed"
    if panel_width(indices, var):
        return "contiguous"
    own, _ = linear(indices[using[0]]).split(lambda atom: var in variables(atom))
    ((atom, step), *others) = own.terms.items() or [(var, 0)]
    slow = (
        isinstance(atom, Binary) and atom.op == "floordiv" and isinstance(atom.b, Const) and var in linear(atom.a).terms
    )
    near = not others and abs(step) <= 2 and (atom is var or slow)
    return "contiguous" if near and all(index == Const(0) for index in indices[using[0] + 1 :]) else "scattered"


def in_memory_order(buffer: Buffer, indices: Sequence[Expr]) -> Sequence[Expr]:
    """The indices with that of the axis whose stride is 1 last."""
    if buffer.strides is None or ONE not in buffer.strides:
        return indices
    return [index for _, index in sorted(zip(buffer.strides, indices, strict=True), key=lambda pair: pair[0] == ONE)]


def _bounds(conditions: Iterable[Expr]) -> Iterator[tuple[Var, int, bool]]:
    """Each size that is bounded from above, its bound, and whether it equals that."""
    for condition in conditions:
        match condition:
            case Binary("le" | "lt" | "eq" as op, Var() as size, Const(bound)) if size.dtype == dtypes.INDEX:
                yield size, bound - (op == "lt"), op == "eq"


def upper_bounds(conditions: Iterable[Expr]) -> dict[Var, int]:
    return {size: bound for size, bound, _ in sorted(_bounds(conditions), key=lambda each: -each[1])}


def typical_sizes(conditions: Iterable[Expr]) -> dict[Var, int]:
    """The sizes to plan for, where conditions bound them from above."""
    found: dict[Var, int] = {}
    for size, bound, is_exact in _bounds(conditions):
        found[size] = min(bound if is_exact else max(bound // 2, 1), found.get(size, ASSUMED_SIZE))
    return found


def written_loops(stmt: Stmt) -> list[For]:
    """The loops in a statement that can have a schedule."""
    return [each for each in walk((stmt,)) if isinstance(each, For) and not is_while(each)]


@dataclass
class Planner:
    sch: Schedule
    target: Target
    threads: int
    knobs: Knobs
    notes: list[str] = field(default_factory=list)
    done: set[str] = field(default_factory=set)
    """The blocks that no further rule should touch."""
    assumed: dict[str, dict[Var, int]] = field(default_factory=dict)
    """For each block of a size variant, the sizes to plan for."""
    refusal: str = ""
    _lookups: tuple[PrimFunc | None, int] = (None, 0)
    _blocks: dict[str, Cursor[Block]] = field(default_factory=dict)

    def attempt(self, step: Callable[..., object], *arguments: object) -> bool:
        """Take a step, or leave everything as it was and keep the reason."""
        noted, done = len(self.notes), set(self.done)
        try:
            with self.sch.transaction():
                step(*arguments)
        except ScheduleError as error:
            self.refusal, self.done = error.message, done
            del self.notes[noted:]
            return False
        return True

    def choose_tunables(self) -> None:
        tunables = self.sch.func.tunables
        for name, default in tunables.values.items() if tunables else ():
            if (value := self.knobs.choose(name, default, tunables.choices[name] if tunables else ())) != default:
                self.sch.set_tunable(name, value)

    def leave_scheduled_nests(self) -> None:
        for stmt in self.sch.func.body:
            if any(each.kind != "serial" or each.annotations for each in written_loops(stmt)):
                self.done.update(names := [each.name for each in walk((stmt,)) if isinstance(each, Block)])
                self.notes.append(f"{listed(names)}: kept as written, because the loops already have a schedule")

    def leave_excess_nests(self) -> None:
        room, left = MAX_BLOCKS, list[str]()
        for stmt in self.sch.func.body:
            names = [each.name for each in walk((stmt,)) if isinstance(each, Block) and each.name not in self.done]
            if len(names) > room:
                left += names
            else:
                room -= len(names)
        if left:
            self.done.update(left)
            self.notes.append(f"{listed(left)}: kept as written, because the rules stop at {MAX_BLOCKS:,} blocks")

    def block(self, name: str) -> Cursor[Block]:
        """A rule asks for every block in turn, and a search for each would take time in proportion to them all."""
        func = self.sch.func
        count = self._lookups[1] + 1 if self._lookups[0] is func else 0
        self._lookups = func, count
        if count == _LOOKUPS_BEFORE_INDEXING:
            self._blocks = {block.stmt.name: block for block in blocks(func)}
        return find_block(func, name) if count < _LOOKUPS_BEFORE_INDEXING else self._blocks[name]

    def loop(self, handle: LoopHandle) -> Cursor[For]:
        assert isinstance(handle.var, Var)
        return find_loop(self.sch.func, handle.var)

    def is_open(self, name: str) -> bool:
        return name not in self.done and any(name in stmt.keys for stmt in self.sch.func.body)

    def open_blocks(self) -> list[str]:
        return [
            block.stmt.name for block in blocks(self.sch.func) if block.stmt.name not in self.done and not block.scope
        ]

    def handle(self, loop: Cursor[For]) -> LoopHandle:
        """A handle that the trace knows, found through a block inside the loop."""
        inner = [block for block in blocks(loop) if any(each.stmt is loop.stmt for each in block.scope_loops)]
        if not inner or is_while(loop.stmt):
            raise ScheduleError(f"loop `{loop.stmt.var.name}` holds no block")
        handles = self.sch.get_loops(inner[0].stmt.name)
        return next(handle for handle in handles if handle.var is loop.stmt.var)

    def own_loops(self, name: str) -> list[LoopHandle]:
        """The loops that hold nothing but this block."""
        block = self.block(name)
        count = len(block.path) - len(own_nest(block).path)
        return self.sch.get_loops(name)[-count:] if count else []

    def size(self, extent: Expr, name: str = "") -> int:
        """An extent, or a guess at it."""
        known = {
            **dict.fromkeys(variables(extent), ASSUMED_SIZE),
            **typical_sizes(self.sch.func.assumptions),
            **self.assumed.get(name, {}),
        }
        return max(int(evaluate(extent, known)), 0)

    def extent(self, handle: LoopHandle) -> int:
        return self.size(self.loop(handle).stmt.extent)

    def lanes(self, buffers: Iterable[Buffer]) -> int:
        return self.target.lanes(max([4, *(dtypes.BYTES[buffer.dtype] for buffer in buffers)]))

    def work(self, stmt: Stmt) -> int:
        """About how many scalar operations a statement takes."""
        inner = sum(map(self.work, stmt.children)) + (0 if stmt.children else 2 + cost_of(*stmt.exprs))
        return inner * (WHILE_TRIPS if is_while(stmt) else self.size(stmt.extent)) if isinstance(stmt, For) else inner

    def patterns(self, root: Cursor[Stmt], var: Var) -> list[tuple[Pattern, bool]]:
        """Each distinct access's pattern along a loop, and whether it is a write."""
        found = dict.fromkeys((a.buffer, a.indices, a.is_write) for a in accesses(root))
        return [(pattern(in_memory_order(buffer, at), var), is_write) for buffer, at, is_write in found]

    def result(self) -> tuple[Schedule, list[str]]:
        return self.sch, ["scheduled automatically:", *(f"  {note}" for note in self.notes or ["there are no loops"])]


def specialize(planner: Planner, conditions: Sequence[Expr]) -> None:
    """Give the sizes that meet each condition a copy of the function, which is planned for sizes typical of them."""
    for condition in conditions:
        for handle in planner.sch.specialize(str(condition)):
            planner.assumed[handle.name] = typical_sizes([condition])
    if conditions:
        planner.notes.append(f"variants for {', '.join(map(str, conditions))} and the rest")


def listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
