"""Parameters and buffers as the source declares them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.errors import ScriptError
from tilewright.ir import dtypes, expr
from tilewright.ir.expr import Buffer, Const, Expr, Load, Var
from tilewright.ir.interpreter import evaluate
from tilewright.ir.rewrite import unique_name
from tilewright.ir.stmt import Alloc, PrimFunc, loads, variables, walk
from tilewright.script import language
from tilewright.script.evaluator import Evaluator, Region, View

MAX_SIZE = 1 << 40
MAX_RANK = 32


@dataclass(frozen=True)
class Parameter:
    """A `T.handle` parameter."""

    name: str


def _length(start: Expr, stop: Expr) -> int | None:
    """The length of a slice, if two probes find it the same."""
    lengths = {evaluate(stop - start, dict.fromkeys(variables(start, stop), probe)) for probe in (3, 101)}
    return lengths.pop() if len(lengths) == 1 else None


class Declarations:
    def __init__(self, evaluate: Evaluator) -> None:
        self._evaluate = evaluate
        self._taken: set[str] = set()
        self.parameters: dict[str, Buffer | Var] = {}

    def is_size(self, value: Expr, *, top_level: bool) -> bool:
        """Whether a top-level value is arithmetic on sizes. It then needs no binding, and can shape a buffer."""
        found = variables(value)
        return top_level and bool(found) and value.dtype == dtypes.INDEX and not loads(value) and self._fixed(found)

    def _fixed(self, found: set[Var]) -> bool:
        return all(var.is_size or var in self.parameters.values() for var in found)

    def _dimension(self, size: Any) -> Expr:
        if isinstance(size, str):
            if not size.isidentifier():
                raise ScriptError(f"a symbolic size is named by an identifier, got {size!r}")
            size = self.parameters.get(size) or self._evaluate.size(size, size)
        result = expr.index(size)
        if isinstance(result, Const) and not 0 <= result.value <= MAX_SIZE:
            raise ScriptError(f"a size must be between 0 and 2**40, got {result.value}")
        if loads(result) or not self._fixed(variables(result)):
            raise ScriptError(f"a buffer's shape can depend only on sizes and scalar parameters, but has `{result}`")
        return result

    def _dimensions(self, sizes: Any) -> tuple[Expr, ...]:
        result = tuple(map(self._dimension, sizes if isinstance(sizes, tuple | list) else (sizes,)))
        if len(result) > MAX_RANK:
            raise ScriptError(f"a buffer has at most {MAX_RANK} dimensions, got {len(result)}")
        return result

    def local(self, name: str, shape: tuple[Expr, ...], dtype: str, **options: Any) -> Buffer:
        name = unique_name(name, self._taken.__contains__)
        self._taken.add(name)
        return Buffer(name, shape, dtype, **options)

    def _buffer(self, name: str, kind: language.Buffer, *, is_parameter: bool) -> Buffer:
        shape, strides = self._dimensions(kind.shape), self._dimensions(kind.strides) if kind.strides else None
        alignment = tuple((int(axis), int(factor), int(offset)) for axis, factor, offset in kind.alignment)
        if kind.elem_offset not in (None, 0, expr.ZERO):
            raise ScriptError("elem_offset can only be 0", hint="Pass a view of the array instead.")
        if strides is not None and (not is_parameter or len(strides) != len(shape)):
            raise ScriptError("only a parameter has strides, one for each dimension")
        if any(is_parameter or not (0 <= a < len(shape) and 0 <= o < f <= 1 << 20) for a, f, o in alignment):
            raise ScriptError("only a local buffer has an alignment: (axis, factor, offset), with offset below factor")
        dtype = dtypes.named(kind.dtype or "float32")
        return self.local(name, shape, dtype, scope=str(kind.scope), strides=strides, alignment=alignment)

    def parameter(self, name: str, kind: Any) -> Buffer | Var | Parameter:
        if name in self.parameters:
            raise ScriptError(f"parameter `{name}` is declared twice")
        if isinstance(kind, language.Handle):
            return Parameter(name)
        if isinstance(kind, language.Buffer):
            self.parameters[name] = self._buffer(name, kind, is_parameter=True)
        elif isinstance(kind, language.ScalarType):
            self.parameters[name] = Var(name, kind.name)
        else:
            raise ScriptError(f"parameter `{name}` needs a type: T.Buffer(shape, dtype), T.handle or a scalar type")
        return self.parameters[name]

    def declare(self, name: str, declaration: language.Declaration) -> Buffer | View:
        source, kind = declaration.source, declaration.buffer
        if source is None:
            return self._buffer(name, kind, is_parameter=False)
        if isinstance(source, Parameter) and source.name not in self.parameters:
            buffer = self.parameters[source.name] = self._buffer(name, kind, is_parameter=True)
            return buffer
        if isinstance(source, Load):
            source = Region(source.buffer, source.indices, (None,) * len(source.indices))
        if not isinstance(source, Region):
            raise ScriptError("T.match_buffer takes a T.handle parameter, once, or a region of a buffer")
        shape, rank = self._dimensions(kind.shape), len(source.starts)
        if len(shape) > rank or dtypes.named(kind.dtype or source.buffer.dtype) != source.buffer.dtype:
            raise ScriptError(f"this region of `{source.buffer.name}` does not have that rank and type")
        if loads(*source.starts, *(stop for stop in source.stops if stop is not None)):
            raise ScriptError(
                "a region cannot start at an element of a buffer", hint="Bind the element to a name first."
            )
        lengths = [
            1 if stop is None else _length(start, stop) for start, stop in zip(source.starts, source.stops, strict=True)
        ]
        # As in TVM, the leading axes of length 1 are dropped; failing that, those indexed without a slice.
        choices = [
            tuple(range(rank - len(shape), rank)),
            tuple(a for a, stop in enumerate(source.stops) if stop is not None),
        ]
        for axes in (each for each in choices if len(each) == len(shape)):
            sizes = dict(zip(axes, map(expr.static, shape), strict=True))
            if all(
                None in (length, sizes.get(axis, 1)) or length == sizes.get(axis, 1)
                for axis, length in enumerate(lengths)
            ):
                break
        else:
            raise ScriptError(f"this region of `{source.buffer.name}` has the lengths {lengths}, not the shape {shape}")
        return View(source.buffer, source.starts, axes, shape)

    def finish(self, names: list[str]) -> tuple[Buffer | Var, ...]:
        for name in names:
            if name not in self.parameters:
                raise ScriptError(f"the handle `{name}` is never given a shape", hint="Call T.match_buffer on it.")
        return tuple(self.parameters[name] for name in names)

    @staticmethod
    def check_sizes(func: PrimFunc) -> None:
        """A call binds each size from a dimension or stride that is exactly that size."""
        bound = {size for buffer in func.buffers for size in (*buffer.shape, *(buffer.strides or ()))}
        shapes = [size for stmt in walk(func.body) if isinstance(stmt, Alloc) for size in stmt.buffer.shape]
        for var in variables(*shapes).union(func.sizes, *(stmt.mentioned for stmt in func.body)):
            if var.is_size and var not in bound:
                raise ScriptError(
                    f"the size `{var.name}` cannot be found from the arguments",
                    hint="Make it a whole dimension of some parameter, or a scalar parameter.",
                )
