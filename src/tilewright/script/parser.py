"""Python statements to IR statements."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from tilewright.errors import ScriptError, Span
from tilewright.ir import dtypes, expr
from tilewright.ir.expr import Buffer, Const, Expr, Load, Var
from tilewright.ir.stmt import Alloc, Axis, Body, For, If, Let, Prefetch, PrimFunc, Stmt, Store, loads, subexpressions
from tilewright.script import language
from tilewright.script.blocks import BlockHeader, attributes, infer_blocks
from tilewright.script.buffers import Declarations, Parameter
from tilewright.script.evaluator import Cell, Evaluator, arithmetic, describe

MAX_NESTING = 48
MAX_EXPRESSION_NODES = 20_000
USER_FAULTS = (ValueError, TypeError, ArithmeticError, LookupError, RecursionError)


@dataclass(frozen=True)
class Source:
    file: str
    lines: Sequence[str]
    first_line: int = 1

    def span(self, line: int) -> Span:
        line -= self.first_line - 1
        return Span(self.file, line, self.lines[line - 1].strip() if 0 < line <= len(self.lines) else "")


class _Widened(Exception):
    """A local that began as a Python number needs a wider type: parse again."""


def parse_function(node: ast.FunctionDef, source: Source, captured: Mapping[str, Any], *, trusted: bool) -> PrimFunc:
    widened: dict[ast.AST, str] = {}
    while True:
        try:
            return copy_context().run(_Parser(source, Evaluator(captured, trusted=trusted), widened).function, node)
        except _Widened:
            continue


def _assigned_below(node: ast.stmt) -> set[str]:
    """The names that statements nested in `node` assign."""
    nested = (inner for inner in ast.walk(node) if inner is not node)
    targets = [
        target
        for inner in nested
        if isinstance(inner, ast.Assign | ast.AugAssign)
        for target in (inner.targets if isinstance(inner, ast.Assign) else [inner.target])
    ]
    names = (name for target in targets for name in (target.elts if isinstance(target, ast.Tuple) else [target]))
    return {name.id for name in names if isinstance(name, ast.Name)}


class _Parser:
    def __init__(self, source: Source, evaluate: Evaluator, widened: dict[ast.AST, str]) -> None:
        self.source = source
        self.evaluate = evaluate
        self.widened = widened
        self.declarations = Declarations(evaluate)
        self.span = source.span(1)
        self.out: list[Stmt] = []
        self.header: BlockHeader | None = None
        self.attrs: dict[str, Any] = {}
        self.extents: dict[Expr, tuple[Expr, Expr]] = {}
        self.reassigned: set[str] = set()
        self.depth = 0

    @contextmanager
    def at(self, node: ast.stmt | ast.arg) -> Iterator[Span]:
        """Blame this line for whatever goes wrong."""
        span = self.span = self.source.span(node.lineno)
        try:
            yield span
        except ScriptError as error:
            error.span = error.span or span
            raise
        except USER_FAULTS as error:
            raise ScriptError(f"cannot read this line: {error}", span) from None

    def function(self, node: ast.FunctionDef) -> PrimFunc:
        with self.at(node) as span:
            arguments = node.args
            if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.defaults:
                raise ScriptError("a kernel takes plain positional parameters, without defaults")
            for size in getattr(node, "type_params", ()):
                self.evaluate.names[size.name] = self.evaluate.size(size.name, size.name)
            parameters = [*arguments.posonlyargs, *arguments.args]
            # Scalars come first, so that an array's shape can name one that follows it.
            scalars = [p for p in parameters if not isinstance(p.annotation, ast.Call | ast.Subscript)]
            for parameter in (*scalars, *(p for p in parameters if p not in scalars)):
                with self.at(parameter):
                    kind = parameter.annotation and self.evaluate(parameter.annotation)
                    self.evaluate.names[parameter.arg] = self.declarations.parameter(parameter.arg, kind)
            self.statements(node.body)
            params = self.declarations.finish([parameter.arg for parameter in parameters])
            func = PrimFunc(node.name, params, infer_blocks(tuple(self.out)), attributes(self.attrs), span)
            self.declarations.check_sizes(func)
            return func

    def statements(self, nodes: list[ast.stmt]) -> None:
        outer, later = self.reassigned, [self.reassigned]
        for node in reversed(nodes[1:]):
            later.append(later[-1] | _assigned_below(node) if hasattr(node, "body") else later[-1])
        for node in nodes:
            self.reassigned = later.pop()
            if any(param.dtype == "float64" for param in self.declarations.parameters.values()):
                expr.DEFAULT_FLOAT.set("float64")
            with self.at(node):
                self.statement(node)
        self.reassigned = outer

    def body(self, nodes: list[ast.stmt], names: Mapping[str, Any], header: BlockHeader | None = None) -> Body:
        """Parse statements in a scope of their own."""
        saved = (self.out, self.header, self.evaluate.names, self.reassigned, self.span)
        self.out, self.header, self.evaluate.names = [], header, self.evaluate.names.new_child(dict(names))
        self.reassigned = set()
        levels = max(len(names), 1)
        self.depth += levels
        if self.depth > MAX_NESTING:
            raise ScriptError(f"loops, blocks and conditions are nested more than {MAX_NESTING} deep")
        self.statements(nodes)
        self.depth -= levels
        body = tuple(self.out)
        self.out, self.header, self.evaluate.names, self.reassigned, self.span = saved
        return body

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.For(target, iterator, body, []):
                self.loop(target, self.evaluate(iterator), body)
            case ast.With([ast.withitem(context, None)], body):
                self.scope(self.evaluate(context), body)
            case ast.If(test, body, otherwise):
                condition, span = self.evaluate(test), self.span
                if isinstance(condition, Expr):
                    self.out.append(If(expr.truth(condition), self.body(body, {}), self.body(otherwise, {}), span=span))
                else:
                    self.statements(body if self.evaluate.constant_truth(condition) else otherwise)
            case ast.Assign([target], value):
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(target, op, value):
                self.assign(target, arithmetic(op, self.evaluate(target), self.evaluate(value)))
            case ast.AnnAssign(ast.Name() as target, annotation, value) if value is not None:
                kind, result = self.evaluate(annotation), self.evaluate(value)
                typed = not isinstance(kind, language.LetType)
                self.bind(target, expr.cast(result, dtypes.named(kind)) if typed else expr.expression(result))
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(value):
                self.directive(self.evaluate(value))
            case _:
                word = self.span.text.split()[0].rstrip(":")
                raise ScriptError(f"this statement (`{word}`) is not in the kernel language")

    def value(self, value: Any, dtype: str | None = None) -> Expr:
        if not isinstance(value, Expr | int | float):
            raise ScriptError(f"expected a number or an expression, got {describe(value)}")
        result = expr.cast(value, dtype) if dtype else expr.expression(value)
        if any(count > MAX_EXPRESSION_NODES for count, _ in enumerate(subexpressions(result))):
            raise ScriptError(f"this expression has more than {MAX_EXPRESSION_NODES:,} operations")
        return result

    def let(self, name: str, value: Expr) -> Var:
        var = Var(name, value.dtype)
        self.out.append(Let(var, value, span=self.span))
        return var

    def store(self, element: Load, value: Any) -> None:
        self.out.append(Store(element.buffer, element.indices, self.value(value, element.dtype), span=self.span))

    def held(self, value: Any) -> Any:
        """A value, or a tuple of them, with memory read now and not where it is later used."""
        if isinstance(value, tuple):
            return tuple(map(self.held, value))
        return self.let("held", value) if isinstance(value, Expr) and loads(value) else value

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            values = value if isinstance(value, tuple) else (value,)
            if len(values) != len(target.elts):
                raise ScriptError(f"cannot assign {len(values)} values to {len(target.elts)} names")
            for element, item in zip(target.elts, self.held(values), strict=True):
                self.assign(element, item)
        elif not isinstance(target, ast.Name):
            if not isinstance(element := self.evaluate(target), Load):
                raise ScriptError("only a name or one element of a buffer can be assigned")
            self.store(element, value)
        elif isinstance(cell := self.evaluate.names.get(target.id), Cell) and isinstance(value, Expr | int | float):
            wider = expr.common_type(cell.buffer[()], value)
            if cell.definition is not None and wider != cell.buffer.dtype:
                self.widened[cell.definition] = wider
                raise _Widened
            if dtypes.is_float(wider) and not dtypes.is_float(cell.buffer.dtype):
                raise ScriptError(
                    f"`{target.id}` is {cell.buffer.dtype}, but is assigned a float",
                    hint="Convert one of them with T.cast.",
                )
            self.store(cell.buffer[()], value)
        else:
            self.bind(target, value)

    def bind(self, target: ast.Name, value: Any) -> None:
        name, names = target.id, self.evaluate.names
        if isinstance(value, language.AxisBinding):
            value = self.axis(name, value)
        elif isinstance(value, language.Declaration):
            value = self.declarations.declare(name, value)
            if isinstance(value, Buffer) and value not in self.declarations.parameters.values():
                self.out.append(Alloc(value, span=self.span))
        elif isinstance(value, Var) and not value.name:
            value = self.evaluate.size(name, name)
        elif (name in names.parents and name not in names.maps[0]) or isinstance(names.get(name), Buffer | Parameter):
            raise ScriptError(
                f"`{name}` is a parameter, buffer or index, and cannot be assigned", hint="Use a new name."
            )
        elif name in self.reassigned and isinstance(value, Expr | int | float):
            typed = isinstance(value, Expr)
            buffer = self.declarations.local(name, (), self.widened.get(target) or expr.natural_type(value))
            self.out.append(Alloc(buffer, span=self.span))
            self.store(buffer[()], value)
            value = Cell(buffer, None if typed else target)
        elif isinstance(value, Expr) and not self.declarations.is_size(value, top_level=self.depth == 0):
            value = self.let(name, self.value(value))
        elif isinstance(value, tuple):
            value = self.held(value)
        names[name] = value

    def bound(self, value: Any) -> Expr:
        """A loop bound. One that reads memory is read once, before the loop."""
        result = expr.index(self.value(value))
        return self.let("bound", result) if loads(result) else result

    def loop(self, target: ast.expr, loops: Any, nodes: list[ast.stmt]) -> None:
        if not isinstance(loops, language.Loops):
            raise ScriptError("a loop runs over range, T.grid, T.serial, T.parallel, T.vectorized or T.unroll")
        targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        names = [each.id for each in targets if isinstance(each, ast.Name)]
        if not len(names) == len(targets) == len(loops.ranges):
            raise ScriptError(f"this loop has {len(loops.ranges)} extents but {len(names)} variables")
        span, headers, values = self.span, [], {}
        for name, (first, last, stride) in zip(names, loops.ranges, strict=True):
            start, stop, step = self.bound(first), self.bound(last), expr.static(expr.index(stride))
            if not step:
                raise ScriptError("a loop's step must be a constant other than 0")
            var, length = Var(name), stop if start == expr.ZERO else stop - start
            extent = length if step == 1 else expr.ceildiv(length if step > 0 else -length, abs(step))
            headers.append((var, expr.ZERO if isinstance(extent, Const) and extent.value < 0 else extent))
            offset = var if step == 1 else var * step
            values[name] = offset if start == expr.ZERO else offset + start
            self.extents[values[name]] = (start, stop) if step == 1 else (expr.ZERO, stop if step > 0 else start + 1)
        body = self.body(nodes, values)
        for var, extent in reversed(headers):
            body = (For(var, extent, body, loops.kind, loops.thread, attributes(loops.annotations), span=span),)
        self.out.extend(body)

    def axis(self, name: str, binding: language.AxisBinding) -> Expr:
        if self.header is None or any(not isinstance(stmt, Alloc) for stmt in self.out):
            raise ScriptError("axes are declared at the start of a `with T.block(...)`")
        value, domain = self.header.outside(expr.index(self.value(binding.value))), binding.domain
        if domain is None:
            if value not in self.extents:
                raise ScriptError(f"T.axis.remap takes loop variables; `{value}` is not one")
            domain = self.extents[value]
        start, stop = map(expr.index, domain if isinstance(domain, tuple) else (0, domain))
        var, shifted = Var(name), start != expr.ZERO
        extent = self.header.outside(stop - start if shifted else stop)
        self.header.axes.append(Axis(var, binding.kind, extent, value - start if shifted else value))
        result = var + start if shifted else var
        self.extents[result] = (start, stop)
        return result

    def scope(self, opener: Any, nodes: list[ast.stmt]) -> None:
        if not isinstance(opener, language.Directive) or opener.name not in ("block", "init"):
            raise ScriptError("`with` opens a T.block or a T.init")
        if opener.name == "block":
            header = BlockHeader(str(opener.arguments[0]) or "block", self.span)
            if header.name == "root" and self.depth == 0:
                self.header = header
                self.statements(nodes)
                self.header = None
            else:
                self.out.append(header.finish(self.body(nodes, {}, header)))
        elif self.header is None or self.header.init is not None:
            raise ScriptError("T.init stands directly in a block, once")
        else:
            self.header.set_init(self.body(nodes, {}), self.out)

    def directive(self, call: Any) -> None:
        if not isinstance(call, language.Directive) or call.name in ("block", "init"):
            raise ScriptError("this expression has no effect")
        if call.name == "func_attr":
            self.attrs.update(*call.arguments)
        elif call.name == "prefetch":
            element = call.arguments[0] if len(call.arguments) == 1 else None
            if not isinstance(element, Load) or element.buffer not in self.declarations.parameters.values():
                raise ScriptError("T.prefetch takes one element of a parameter")
            self.out.append(Prefetch(element, span=self.span))
        elif call.name != "evaluate":
            if self.header is None:
                raise ScriptError(f"T.{call.name} stands directly in a block")
            self.header.declare(call, self.span, self.out)
