"""Calling one compiled function: straight through the native entry, or by the careful path when that declines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import ArgumentError, ScratchError, Span
from tilewright.hardware import thread_count
from tilewright.ir import dtypes, scalars
from tilewright.ir.expr import Buffer, Var
from tilewright.ir.interpreter import out_of_bounds
from tilewright.ir.stmt import PrimFunc
from tilewright.runtime import abi
from tilewright.runtime.arguments import in_order, prepared
from tilewright.runtime.loader import Host, Library


def _role(func: PrimFunc, param: Buffer | Var) -> int:
    return int(param in func.outputs) if isinstance(param, Buffer) else 3 if dtypes.is_float(param.dtype) else 2


class Launcher:
    """`fast(*arguments)` gives None, or a failure to pass to `recover`. `checks` holds (buffer, axis, line)."""

    def __init__(
        self, host: Host, code: bytes, symbol: str, func: PrimFunc, checks: Sequence[tuple[str, int, Span | None]]
    ) -> None:
        self.library = Library(code)
        self._host, self._func, self._checks = host, func, checks
        parameters = [(_role(func, param), abi.dl_type(param.dtype)) for param in func.params]
        threads = thread_count()
        self.fast = host.entry(self.library, f"{symbol}_packed", parameters, threads, trusted=False)
        self._vouched = host.entry(self.library, f"{symbol}_packed", parameters, threads, trusted=True)

    def recover(
        self, failure: tuple[int, int, int] | None, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        """Finish a call that the fast path declined or (with no failure) never tried, or raise its error."""
        if failure is None or failure[0] == abi.BAD_ARGUMENT:
            arguments = in_order(self._func, arguments, keywords)
            if (self._host.adopt_torch() or keywords) and (failure := self.fast(*arguments)) is None:
                return
        if failure is None or failure[0] == abi.BAD_ARGUMENT:
            with prepared(self._func, arguments) as (usable, _):
                wrap = scalars.fit(dtypes.INDEX)
                if (failure := self._vouched(*(wrap(v) if isinstance(v, int) else v for v in usable))) is None:
                    return
                self._raise(*failure)
        self._raise(*failure)

    def _raise(self, status: int, index: int, extent: int) -> None:
        if status == abi.NO_SCRATCH:
            raise ScratchError(f"`{self._func.name}` cannot allocate its local buffers at these sizes")
        if status == abi.BAD_ARGUMENT:
            raise ArgumentError(
                f"the arguments of `{self._func.name}` cannot be laid out with the strides that it declares"
            )
        buffer, axis, span = self._checks[status - abi.FIRST_CHECK]
        raise out_of_bounds(buffer, axis, index, extent, span)
