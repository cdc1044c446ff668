"""Statements for a CPU. Each top-level loop and each parallel loop becomes a function of its own.

That keeps LLVM's time linear in the size of a kernel, and lets each buffer arrive as a `noalias` argument, from which
LLVM keeps accumulators in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.analysis.byte_sums import ANNOTATION, byte_sum
from tilewright.backends.cpu.emitter.byte_sums import emit_byte_sum
from tilewright.backends.cpu.emitter.scratch import ScratchPlan, byte_size
from tilewright.backends.cpu.passes.lanes import tail_test
from tilewright.codegen import lanes
from tilewright.codegen.arithmetic import Arithmetic
from tilewright.codegen.bodies import BodyEmitter
from tilewright.codegen.builder import Builder, Value, constant
from tilewright.codegen.expressions import Memory
from tilewright.codegen.lanes import Addresses
from tilewright.codegen.maths import Features
from tilewright.hardware import CpuTarget
from tilewright.intrinsics import match_instruction
from tilewright.ir import dtypes
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Binary, Buffer, Checked, Const, Expr, Load, Unary, Var, all_of, maximum, static
from tilewright.ir.intervals import Interval, interval
from tilewright.ir.reduction import as_update
from tilewright.ir.stmt import Alloc, Attribute, Body, For, Let, Prefetch, Stmt, Store, subexpressions, variables, walk
from tilewright.runtime import abi

CONTEXT = Value("%context", "ptr")
# With symbolic sizes, a parallel loop of fewer inner steps than this runs on the calling thread.
_LEAST_PARALLEL_STEPS = 4096


@dataclass
class ModuleState:
    """Without `contracts`, only a product that is the term of a sum may join an FMA."""

    cpu: CpuTarget
    scratch: ScratchPlan
    #: The outputs whose stores go past the caches, each with the condition for that.
    streamed: Mapping[Buffer, Expr]
    contracts: bool
    #: Bounds on what the local buffers of bytes hold.
    contents: Mapping[Buffer, Interval]
    pair_sums: Mapping[str, Attribute]
    declarations: dict[str, str] = field(default_factory=dict)
    functions: list[str] = field(default_factory=list)


class StatementEmitter(BodyEmitter):
    """Emits one function, which returns a status. `role` says what it is inside of."""

    def __init__(self, module: ModuleState, role: str) -> None:
        is_arm = module.cpu.architecture == "aarch64"
        code = Builder(module.declarations, unaligned=True)
        features = Features(module.cpu.has_fma, {"fma", "avx512f", "avx512vl"} <= module.cpu.features)
        super().__init__(Arithmetic(code, is_arm or "f16c" in module.cpu.features, is_arm, module.contracts, features))
        self.module = module
        self.role = role
        #: The buffers, allocated in a vectorized loop, that hold the same for every lane.
        self._uniform: set[Buffer] = set()
        #: Stores that leave gaps, held back in case the next ones fill them.
        self._held: list[tuple[tuple[Buffer, object, object], Addresses, Value]] = []

    def field(self, name: str) -> Value:
        return self.code.offset(CONTEXT, getattr(abi.Context, name).offset)

    def fail(self, check: int, index: Value, extent: Value) -> None:
        code, status = self.code, abi.FIRST_CHECK + check
        swap = code.emit(f"cmpxchg {self.field('status')}, i64 0, i64 {status} monotonic monotonic", INDEX)
        first = code.emit(f"extractvalue {{i64, i1}} {swap.text}, 1", "bool")

        def report() -> None:
            code.store(self.field("index"), index)
            code.store(self.field("extent"), extent)

        code.branch(first, report)
        code.do(f"ret i32 {status}")

    def expr(self, expr: Expr) -> Value:
        match expr:
            case Unary("cast", source, dtypes.INDEX) if source.dtype in ("float32", "float64") and not self.axes:
                # A branch that is never taken costs less than saturating, and does not delay an index.
                code, value = self.code, self.expr(source)
                fits = code.op("fcmp olt", code.intrinsic("fabs", value), 2.0**63)
                return code.either(
                    fits,
                    lambda: code.convert("fptosi", value, INDEX),
                    lambda: self.arithmetic.cast(value, source.dtype, INDEX),
                )
        return super().expr(expr)

    def _read(self, element: Load, addresses: Addresses | None) -> Value:
        """An element that all lanes share is read whenever it exists. A branch on the mask would cost far more."""
        is_shared = addresses and len(addresses.places) == 1 and self.mask and self.mask.lanes > 1
        is_plain = not any(isinstance(each, Load | Checked) for each in subexpressions(*element.indices))
        if not (addresses and is_shared and is_plain) or self.mask is self.occupied or self._always_inside(element):
            return super()._read(element, addresses)
        code, pairs = self.code, zip(element.indices, element.buffer.shape, strict=True)
        exists = self.expr(all_of((index >= 0) & (index < size) for index, size in pairs))
        if exists.lanes > 1:
            return super()._read(element, addresses)
        return code.load(code.select(exists, addresses.pointer(code, addresses.places[0]), CONTEXT), addresses.dtype)

    def end_step(self, loop: For) -> None:
        """LLVM would move the loads of one unrolled step into the step before, and spill a register tile for them."""
        has_tile = any(isinstance(each, For) and each.kind == "unroll" for each in loop.body)
        if has_tile and loop.annotations.get("unroll_count", 1) != 1:
            self.code.do('call void asm sideeffect "", ""()')

    def poll(self) -> None:
        status = self.code.emit(f"load atomic i64, {self.field('status')} monotonic, align 8", INDEX)
        self._propagate(self.code.convert("trunc", status, "int32"))

    def store(self, store: Store) -> None:
        if store.buffer in self._uniform and self.axes:
            axes, mask, self.axes, self.mask = self.axes, self.mask, {}, None
            self.code.branch(self.code.any(mask or constant(True, dtypes.BOOL)), lambda: self.store(store))
            self.axes, self.mask = axes, mask
            return
        outside, update = self.arithmetic, None if self.arithmetic.contracts else as_update(store)
        if update and update.op == "add" and isinstance(term := update.term, Binary) and term.op == "mul":
            a, b = Var("a", term.dtype), Var("b", term.dtype)
            self.values |= {a: self.expr(term.a), b: self.expr(term.b)}
            store = replace(store, value=store.target + a * b)
            self.arithmetic = replace(outside, contracts=True)
        super().store(store)
        self.arithmetic = outside

    def write(self, element: Load, addresses: Addresses | None, value: Value) -> None:
        width = self.module.cpu.vector_bytes
        is_whole = self.mask is None and self.lanes * dtypes.BYTES[element.dtype] % width == 0
        is_run = addresses and addresses.is_contiguous and len(addresses.places) == self.lanes
        is_slow = not (self.memory[element.buffer].private or self.module.cpu.has_mask_registers)
        if element.buffer in self.module.streamed and is_whole and addresses and is_run:
            stored = self.code.spread(self.arithmetic.to_memory(value, element.dtype), self.lanes)
            is_wanted = self.expr(self.module.streamed[element.buffer])
            self.code.stream(addresses.pointer(self.code, addresses.places[0]), stored, width, is_wanted)
        elif addresses and is_run and self.mask and self.mask is self.occupied and is_slow:
            # The last vector of a loop is often whole, and is so each time.
            stored = self.code.spread(self.arithmetic.to_memory(value, element.dtype), self.lanes)
            is_partial, masked = self.code.any(self.code.op("xor", self.mask, True)), super().write
            self.code.branch(
                is_partial, lambda: masked(element, addresses, value), lambda: lanes.store(self.code, addresses, stored)
            )
        else:
            super().write(element, addresses, value)

    def blend(self, buffer: Buffer, mask: Value, new: Value, old: Value) -> Value:
        """LLVM would turn it back into AVX2's masked store, which is slow on AMD's cores."""
        value, cpu, size = super().blend(buffer, mask, new, old), self.module.cpu, dtypes.BYTES[new.dtype]
        is_in_registers = (static(byte_size(buffer)) or 0) <= size * new.lanes
        if is_in_registers or size < 4 or "avx" not in cpu.features or cpu.has_mask_registers:
            return value
        floats = self.code.convert("bitcast", value, f"float{8 * size}")
        return self.code.convert("bitcast", self.code.intrinsic("arithmetic.fence", floats), value.dtype)

    def _hold(self, store: Store) -> bool:
        """Keep back a store such as `Y[2 * i]`, so that it and `Y[2 * i + 1]` become one. Says whether it did."""
        if self.lanes == 1 or self.mask or store.buffer in store.loaded or self.memory[store.buffer].private:
            return False
        addresses = self._addresses(store.target)
        if addresses is None or len(addresses.bases) > 1 or len(addresses.runs(0)) < self.lanes:
            return False
        forms = list(self._terms(store.target).values())
        origin = store.buffer, forms[0].terms, forms[1:]
        taken = {place for _, each, _ in self._held for place in each.places}
        if self._held and (self._held[0][0] != origin or taken.intersection(addresses.places)):
            self._release()
        value = self.arithmetic.to_memory(self.expr(store.value), store.buffer.dtype)
        self._held.append((origin, addresses, self.code.spread(value, self.lanes)))
        return True

    def _release(self) -> None:
        if self._held:
            places = [place for _, addresses, _ in self._held for place in addresses.places]
            values = self.code.concatenate([value for _, _, value in self._held])
            lanes.store(self.code, replace(self._held[0][1], places=places), values)
            self._held = []

    def body(self, body: Body) -> None:
        super().body(body)
        self._release()

    def unrolled(self, body: Body) -> None:
        super().body(body)

    def statement(self, stmt: Stmt) -> None:
        code, is_straight = self.code, isinstance(stmt, Let | Store) or getattr(stmt, "kind", "") == "unroll"
        if self._held and (not is_straight or self._held[0][0][0] in stmt.loaded):
            self._release()
        if isinstance(stmt, Store):
            if self._hold(stmt):
                return
            self._release()
        if isinstance(stmt, Alloc):
            (self._uniform.add if self.axes else self._uniform.discard)(stmt.buffer)
        match stmt:
            case Alloc(buffer) if buffer not in self.module.scratch.slots and buffer not in self.memory:
                self.memory[buffer] = Memory(code.alloca(static(byte_size(buffer)) or 1), private=True)
            case Prefetch(element):
                self._prefetch(element)
            case _:
                super().statement(stmt)

    def _prefetch(self, element: Load) -> None:
        """One hint for each cache line of the lanes, unless their places depend on the data."""
        if addresses := self._addresses(element):
            per_line = max(self.module.cpu.line_bytes // dtypes.BYTES[element.dtype], 1)
            hints = [constant(number, "int32") for number in (0, 3, 1)]
            for run in addresses.runs(per_line - 1):
                for place in run[::per_line]:
                    self.code.call("llvm.prefetch.p0", [addresses.pointer(self.code, place), *hints], None)

    def loop(self, loop: For) -> None:
        count = static(loop.extent)
        if loop.kind == "parallel" and self.role != "task" and not self.axes:
            self._parallel(loop)
        elif self.role == "host":
            _, arguments, name = self._outline((loop,), "serial", lambda inner: inner.loop(loop))
            self._propagate(self.code.emit(f"call i32 @{name}({', '.join(map(str, [CONTEXT, *arguments]))})", "int32"))
        elif ANNOTATION in loop.annotations and (sums := byte_sum(loop, self.ranges)):
            plainly = partial(self.loop, replace(loop, annotations={}))
            emit_byte_sum(self, sums, self.module.cpu, self.module.contents, plainly)
        elif not self.axes and (match := match_instruction(loop, self.module.cpu, self.module.pair_sums)):
            operands = []
            for operand, loops in match.operands:
                with self._across(loops):
                    operands.append(self.code.spread(self.expr(operand), self.lanes))
            with self._across(match.loops):
                self.assign(match.accumulator, match.emit(self.code, self.expr(match.accumulator), *operands))
        elif loop.kind == "vectorized" and count is not None and count > 0:
            with self.vectorized(loop.var, count):
                if self.mask is None and (test := tail_test(loop)):
                    with self.masked(self.expr(test.condition)):
                        self.occupied = self.mask
                        self.body(test.then)
                else:
                    self.body(loop.body)
        else:
            super().loop(loop)

    def _across(self, loops: Sequence[tuple[Var, int]]) -> ExitStack:
        stack = ExitStack()
        for var, extent in loops:
            stack.enter_context(self.vectorized(var, extent))
        return stack

    def _propagate(self, status: Value) -> None:
        with self.code.leaving_if(self.code.op("icmp ne", status, 0)):
            self.code.do(f"ret {status}")

    def _captures(self, body: Body) -> tuple[list[Var], list[Buffer]]:
        buffers = [b for b in self.memory if any(b in stmt.buffers for stmt in body)]
        used = variables(
            *(size for b in frozenset().union(*(s.buffers for s in body)) for size in (*b.shape, *(b.strides or ())))
        )
        used = used.union(*(stmt.mentioned for stmt in body))
        defined = {stmt.var for stmt in walk(body) if isinstance(stmt, For | Let)}
        own = {
            stmt.buffer
            for stmt in walk(body)
            if isinstance(stmt, Alloc) and stmt.buffer not in self.module.scratch.slots
        }
        return [var for var in self.values if var in used and var not in defined], [b for b in buffers if b not in own]

    def _outline(
        self, body: Body, role: str, fill: Callable[[StatementEmitter], None], extra: Sequence[str] = ()
    ) -> tuple[list[Buffer], list[Value], str]:
        """Emit a function over what the body uses. Gives the buffers among those, all their values, and its name."""
        scalars, buffers = self._captures(body)
        inner = StatementEmitter(self.module, role)
        inner.ranges = dict(self.ranges)
        inner.memory = {buffer: Memory(Value(f"%buffer{n}", "ptr")) for n, buffer in enumerate(buffers)}
        inner.values = {var: Value(f"%scalar{n}", self.values[var].dtype) for n, var in enumerate(scalars)}
        parameters = [f"ptr noalias {each.pointer.text}" for each in inner.memory.values()]
        parameters += [*map(str, inner.values.values()), *extra]
        fill(inner)
        if any(not stmt.stored.isdisjoint(self.module.streamed) for stmt in body):
            # Other threads see streamed stores in order only after a fence.
            inner.code.do("fence seq_cst")
        inner.code.do("ret i32 0")
        name = f"tw.{role}{len(self.module.functions)}"
        self.module.functions.append(
            inner.code.definition(f"internal i32 @{name}({', '.join([str(CONTEXT), *parameters])}) noinline #0")
        )
        return (
            buffers,
            [*(self.memory[buffer].pointer for buffer in buffers), *(self.values[var] for var in scalars)],
            name,
        )

    def _parallel(self, loop: For) -> None:
        code, extent = self.code, self.expr(loop.extent)
        span = [Value("%begin", INDEX), Value("%end", INDEX)]
        buffers, captured, name = self._outline(
            (loop,), "task", lambda inner: inner._iterate(loop, *span), list(map(str, span))
        )
        private = {n: self.expr(byte_size(b)) for n, b in enumerate(buffers) if self.module.scratch.is_per_thread(b)}
        fields = [*captured, *private.values()]
        closure = code.alloca(8 * len(fields) + 8)
        for position, value in enumerate(fields):
            code.store(code.offset(closure, 8 * position), value)
        self.module.functions.append(
            self._trampoline(name, fields, {n: len(captured) + k for k, n in enumerate(private)}, span)
        )

        def threaded() -> None:
            pool = code.load(self.field("parallel_for"), "ptr")
            code.do(f"call void {pool.text}({CONTEXT}, ptr @{name}.run, {closure}, {extent})")

        steps = _steps(loop, frozenset(self.values) - {s.var for s in walk((loop,)) if isinstance(s, For | Let)})
        worthwhile = self.expr(Const(True, "bool") if isinstance(steps, Const) else steps >= _LEAST_PARALLEL_STEPS)
        code.branch(
            worthwhile,
            threaded,
            lambda: code.do(f"call void @{name}.run({CONTEXT}, {closure}, i64 0, {extent}, i64 0)"),
        )
        self._propagate(code.convert("trunc", code.load(self.field("status"), INDEX), "int32"))

    def _trampoline(self, name: str, fields: Sequence[Value], strides: Mapping[int, int], span: Sequence[Value]) -> str:
        """The task that the pool calls: it unpacks the closure, and finds this thread's share of the scratch memory."""
        code, closure, thread = Builder(self.module.declarations), Value("%closure", "ptr"), Value("%thread", INDEX)
        values = [code.load(code.offset(closure, 8 * position), value.dtype) for position, value in enumerate(fields)]
        for pointer, stride in strides.items():
            values[pointer] = code.offset(values[pointer], code.op("mul", thread, values[stride]))
        code.do(f"call i32 @{name}({', '.join(map(str, [CONTEXT, *values[: len(values) - len(strides)], *span]))})")
        code.do("ret void")
        return code.definition(
            f"internal void @{name}.run({', '.join(map(str, [CONTEXT, closure, *span, thread]))}) #0"
        )


def _steps(stmt: Stmt, known: frozenset[Var]) -> Expr:
    """About how many statements run, counting a vector as one. It is a float, so that it cannot wrap."""
    inner: Expr = sum((_steps(child, known) for child in stmt.children), Const(float(not stmt.children), "float32"))
    if not isinstance(stmt, For) or stmt.kind == "vectorized":
        return inner
    if variables(stmt.extent) <= known:
        return inner * maximum(stmt.extent, 0)
    return inner * min(interval(stmt.extent, {})[1], 256)
