"""A kernel's C entry point: it checks the arguments, binds the sizes, claims scratch memory and runs the body."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from functools import reduce

from tilewright.analysis.byte_contents import byte_contents
from tilewright.analysis.strides import strides_of
from tilewright.backends.cpu.emitter.scratch import ScratchPlan, byte_size
from tilewright.backends.cpu.emitter.statements import CONTEXT, ModuleState, StatementEmitter
from tilewright.codegen.builder import Builder, Value, constant
from tilewright.codegen.expressions import Memory
from tilewright.codegen.native import attributes
from tilewright.hardware import CpuTarget
from tilewright.ir import dtypes
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Const, Expr, Var, all_of, cast, equal, maximum, select
from tilewright.ir.intervals import MAX_SIZE
from tilewright.ir.linear import simplify
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime import abi

_MOST_SCRATCH_BYTES = float(1 << 46)


def _c_type(param: Buffer | Var) -> str:
    return "ptr" if isinstance(param, Buffer) else "float64" if dtypes.is_float(param.dtype) else INDEX


class _Entry(StatementEmitter):
    def __init__(self, module: ModuleState, func: PrimFunc, outputs: tuple[Buffer, ...]) -> None:
        super().__init__(module, "host")
        self.func, self.outputs = func, outputs
        self.required: list[Expr] = []
        self.spans: dict[Buffer, tuple[Expr, Expr]] = {}

    def named(self, value: Value) -> Var:
        var = Var("argument", value.dtype)
        self.values[var] = value
        return var

    def require(self, status: int) -> None:
        """Return `status` unless all that was required so far holds."""
        holds = reduce(lambda a, b: self.code.op("and", a, b), map(self.expr, self.required), self.expr(TRUE))
        with self.code.leaving_if(self.code.op("xor", holds, True)):
            self.code.do(f"ret i32 {status}")
        self.required = []

    def read(self, tensor: Value, name: str, dtype: str) -> Value:
        return self.code.load(self.code.offset(tensor, getattr(abi.DLTensor, name).offset), dtype)

    def bind(self, arguments: list[Value]) -> None:
        tensors = {}
        for param, argument in zip(self.func.params, arguments, strict=True):
            if isinstance(param, Buffer):
                tensors[param] = argument
                for name, wanted in (
                    ("device_type", abi.DL_CPU),
                    ("ndim", len(param.shape)),
                    ("dtype", abi.dl_type(param.dtype)),
                ):
                    self.required.append(equal(self.named(self.read(argument, name, "int32")), wanted))
                continue
            given = self.named(argument)
            self.values[param] = self.expr(cast(given, param.dtype))
            if not dtypes.is_float(param.dtype):
                self.required.append(equal(cast(param, INDEX), given))
        self.require(abi.BAD_ARGUMENT)
        layouts = {buffer: self.layout(buffer, tensor) for buffer, tensor in tensors.items()}
        for buffer, (shape, strides) in layouts.items():
            self.check_layout(buffer, shape, strides)
        self.required += self.func.assumptions
        for a, b in itertools.combinations(tensors, 2):
            if a in self.outputs or b in self.outputs:
                (start, size), (other, length) = self.spans[a], self.spans[b]
                self.required.append((start + size <= other) | (other + length <= start) | (size <= 0) | (length <= 0))
        self.require(abi.BAD_ARGUMENT)

    def layout(self, buffer: Buffer, tensor: Value) -> tuple[list[Expr], list[Expr]]:
        """The argument's shape and strides. A symbolic size takes its value from the first that mentions it."""
        code = self.code
        self.memory[buffer] = Memory(
            code.offset(self.read(tensor, "data", "ptr"), self.read(tensor, "byte_offset", INDEX))
        )
        sizes, steps = self.read(tensor, "shape", "ptr"), self.read(tensor, "strides", "ptr")
        is_dense = code.emit(f"icmp eq {steps}, null", dtypes.BOOL)
        shape, given = (
            [self.named(code.load(code.offset(array, axis, INDEX), INDEX)) for axis in range(len(buffer.shape))]
            for array in (sizes, code.select(is_dense, sizes, steps))
        )
        dense = strides_of(Buffer("", tuple(shape), buffer.dtype))[1:]
        strides = [select(self.named(is_dense), a, b) for a, b in zip(dense, given, strict=True)]
        for declared, actual in zip((*buffer.shape, *(buffer.strides or ())), (*shape, *strides), strict=False):
            if isinstance(declared, Var) and declared not in self.values:
                self.values[declared] = self.expr(actual)
                self.required.append(cast(actual, "uint64") <= MAX_SIZE)
        return list(shape), strides

    def check_layout(self, buffer: Buffer, shape: list[Expr], strides: list[Expr]) -> None:
        width, is_empty = dtypes.BYTES[buffer.dtype], ~all_of(size > 0 for size in shape)
        start = self.named(self.code.convert("ptrtoint", self.memory[buffer].pointer, INDEX))
        self.required += [equal(a, b) for a, b in zip(shape, buffer.shape, strict=True)]
        usable = [~equal(start, 0), *([equal(start & (width - 1), 0)] if buffer in self.outputs else [])]
        for size, actual, declared in zip(shape, strides, strides_of(buffer)[1:], strict=True):
            usable.append((size <= 1) | (equal(actual, declared) & (actual >= int(buffer in self.outputs))))
        if buffer.strides is not None and buffer in self.outputs:
            for (m, a), (n, b) in itertools.combinations(zip(shape, strides, strict=True), 2):
                usable.append((m <= 1) | (n <= 1) | (a >= b * n) | (b >= a * m))
        self.required.append(is_empty | all_of(usable))
        last = sum(((size - 1) * stride for size, stride in zip(shape, strides, strict=True)), ZERO)
        self.spans[buffer] = (start, self.named(self.expr(select(is_empty, 0, (last + 1) * width))))

    def claim_scratch(self) -> None:
        code, plan = self.code, self.module.scratch
        threads = self.named(code.load(self.field("threads"), INDEX))
        sizes: dict[int, Expr] = defaultdict(lambda: ZERO)
        for buffer, slot in plan.slots.items():
            # The estimate cannot wrap, so it vouches for the exact size.
            estimate = reduce(
                lambda a, b: a * maximum(b, 0),
                buffer.shape,
                cast(threads if plan.is_per_thread(buffer) else Const(1), "float64"),
            )
            self.required.append(estimate * dtypes.BYTES[buffer.dtype] < _MOST_SCRATCH_BYTES)
            size = byte_size(buffer) * threads if plan.is_per_thread(buffer) else byte_size(buffer)
            sizes[slot] = self.named(self.expr(maximum(sizes[slot], size if slot >= 0 else 0)))
        self.require(abi.NO_SCRATCH)
        starts, total = {}, self.expr(ZERO)
        for slot, size in sizes.items():
            starts[slot], total = total, code.op("add", total, self.expr(size))
        block = code.emit(f"call ptr {code.load(self.field('scratch'), 'ptr').text}({CONTEXT}, {total})", "ptr")
        self.required.append(self.named(code.emit(f"icmp ne {block}, null", dtypes.BOOL)))
        self.require(abi.NO_SCRATCH)
        self.memory.update({buffer: Memory(code.offset(block, starts[slot])) for buffer, slot in plan.slots.items()})


def _packed(symbol: str, arguments: list[Value]) -> str:
    code, slots = Builder({}), Value("%slots", "ptr")
    values = [code.load(code.offset(slots, 8 * position), each.dtype) for position, each in enumerate(arguments)]
    code.do(f"ret {code.emit(f'''call i32 @{symbol}({', '.join(map(str, [CONTEXT, *values]))})''', 'int32')}")
    return code.definition(f"i32 @{symbol}_packed({CONTEXT}, {slots}) #0")


def _is_streamed(func: PrimFunc, output: Buffer) -> Expr:
    if func.attrs.get("stream_outputs"):
        return TRUE
    least = func.attrs.get(f"stream_{output.name}_above")
    count = math.prod(output.shape, start=ONE)
    return simplify(count > least // dtypes.BYTES[output.dtype]) if isinstance(least, int) else FALSE


def emit_module(lowered: PrimFunc, outputs: tuple[Buffer, ...], cpu: CpuTarget, symbol: str) -> str:
    """LLVM IR that defines `symbol` and `symbol_packed`, as `runtime.abi` describes them."""
    streamed = {buffer: test for buffer in outputs if (test := _is_streamed(lowered, buffer)) != FALSE}
    contracts = not lowered.attrs.get("fma_in_reductions_only")
    module = ModuleState(
        cpu, ScratchPlan.of(lowered.body), streamed, contracts, byte_contents(lowered.body), lowered.pair_sums
    )
    entry = _Entry(module, lowered, outputs)
    arguments = [Value(f"%argument{position}", _c_type(param)) for position, param in enumerate(lowered.params)]
    entry.bind(arguments)
    if module.scratch.slots:
        entry.claim_scratch()
    entry.body(lowered.body)
    entry.code.do(f"ret {constant(abi.OK, 'int32')}")
    # The checks run once a call and hold no loop. Optimising them would be a third of a small kernel's compile time.
    main = entry.code.definition(f"i32 @{symbol}({', '.join(map(str, [CONTEXT, *arguments]))}) noinline optnone #0")
    return "\n\n".join(
        [*module.functions, main, _packed(symbol, arguments), *module.declarations.values(), attributes(cpu)]
    )
