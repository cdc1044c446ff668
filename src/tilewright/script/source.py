"""The ways in: a decorated function, a decorated class, or text."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any, overload

from tilewright.errors import ScriptError, Span
from tilewright.ir.expr import Expr, Var, expression, index
from tilewright.ir.index_map import IndexMap
from tilewright.ir.stmt import Module, PrimFunc
from tilewright.script.evaluator import Evaluator
from tilewright.script.parser import USER_FAULTS, Source, parse_function

MAX_SOURCE_BYTES = 1 << 20
MAX_SYNTAX_DEPTH = 420


def _tree(source: Source, text: str, mode: str = "exec") -> Any:
    try:
        return ast.parse(text, source.file, mode)
    except SyntaxError as error:
        raise ScriptError(f"invalid syntax: {error.msg}", source.span(error.lineno or 1)) from None
    except (RecursionError, MemoryError, ValueError) as error:
        raise ScriptError(f"the source cannot be read: {error or 'it is nested too deeply'}") from None


def _check_depth(source: Source, root: ast.AST) -> None:
    level = [root]
    for _ in range(MAX_SYNTAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        line = max(getattr(node, "lineno", 1) for node in level)
        raise ScriptError(
            f"the source is nested more than {MAX_SYNTAX_DEPTH} levels deep",
            source.span(line),
            "Name parts of the expression with local bindings.",
        )


@lru_cache(maxsize=8)
def _definitions(file: str, text: str) -> dict[int, ast.FunctionDef]:
    """A file's function definitions, by the line on which each starts."""
    nodes = ast.walk(_tree(Source(file, text.split("\n")), text))
    return {
        min([node.lineno, *(each.lineno for each in node.decorator_list)]): node
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }


def _captured(function: FunctionType) -> dict[str, Any]:
    """The names that a function can see. Those used only in annotations are in its definer's frame, not its closure."""
    names = dict(function.__globals__)
    frame: FrameType | None = inspect.currentframe()
    while frame and not any(constant is function.__code__ for constant in frame.f_code.co_consts):
        frame = frame.f_back
    if frame and frame.f_back and "__qualname__" in frame.f_locals:
        names.update(frame.f_back.f_locals)
    names.update(frame.f_locals if frame else {})
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            names[name] = cell.cell_contents
    return names


@overload
def prim_func(function: Callable[..., Any]) -> PrimFunc: ...
@overload
def prim_func(function: None = None, **options: bool) -> Callable[[Callable[..., Any]], PrimFunc]: ...
def prim_func(function: Callable[..., Any] | None = None, **options: bool) -> Any:
    """Read a Python function as a kernel. TVM's options (`s_tir`, `private`, `check_well_formed`) have no effect."""
    if function is None:
        return prim_func
    if not isinstance(function, FunctionType):
        raise ScriptError(f"T.prim_func needs a Python function, got {type(function).__name__}")
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    node = _definitions(code.co_filename, text).get(code.co_firstlineno)
    if node is None:
        raise ScriptError(
            f"cannot find the source of `{function.__name__}`",
            hint="Define it with `def` in a file or a notebook, or pass its text to T.parse.",
        )
    source = Source(code.co_filename, text.split("\n"))
    _check_depth(source, node)
    return parse_function(node, source, _captured(function), trusted=True)


def ir_module(namespace: type) -> Module:
    """Collect the kernels of a class into a module."""
    return Module({name: value for name, value in vars(namespace).items() if isinstance(value, PrimFunc)})


@contextlib.contextmanager
def _reading(span: Span) -> Iterator[None]:
    try:
        yield
    except USER_FAULTS as error:
        raise ScriptError(getattr(error, "message", str(error)), getattr(error, "span", None) or span) from None


def _source(text: str, file: str) -> Source:
    if not isinstance(text, str):
        raise ScriptError(f"expected source text, got {type(text).__name__}")
    if len(text) > MAX_SOURCE_BYTES:
        raise ScriptError(f"the source has {len(text):,} characters; the limit is {MAX_SOURCE_BYTES:,}")
    return Source(file, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n"))


def parse(text: str, constants: Mapping[str, Any] | None = None, *, file: str = "<text>") -> Any:
    """Read one function from text, or a module if there are several. None of the text is run as Python.

    Imports are skipped, `T` is the language, and assignments before a function define constants and symbolic sizes.
    """
    source = _source(text, file)
    code = "\n".join(source.lines)
    indented = next((line for line in source.lines if line.strip() and line.strip()[0] != "#"), "")[:1].isspace()
    tree = _tree(replace(source, first_line=2), "if 1:\n" + code) if indented else _tree(source, code)
    _check_depth(source, ast.increment_lineno(tree, -1) if indented else tree)
    statements = [*tree.body[0].body, *tree.body[1:]] if indented else tree.body
    names: dict[str, Any] = {"T": sys.modules["tilewright.script"], **(constants or {})}
    functions: dict[str, PrimFunc] = {}
    for node in (
        inner for outer in statements for inner in (outer.body if isinstance(outer, ast.ClassDef) else [outer])
    ):
        with _reading(source.span(node.lineno)):
            if isinstance(node, ast.FunctionDef):
                functions[node.name] = parse_function(node, source, names, trusted=False)
            elif isinstance(node, ast.Assign):
                _assign_constants(node, names)
            elif not isinstance(node, ast.Import | ast.ImportFrom) and not isinstance(
                getattr(node, "value", 0), ast.Constant
            ):
                raise ScriptError("only functions, constants and imports can stand outside a function")
    if not functions:
        raise ScriptError("the text defines no function")
    return Module(functions) if len(functions) > 1 else next(iter(functions.values()))


def _assign_constants(node: ast.Assign, names: dict[str, Any]) -> None:
    evaluate = Evaluator({}, trusted=False)
    evaluate.names.update(names)
    value = evaluate(node.value)
    for target in node.targets:
        for name, item in zip(target.elts, value, strict=True) if isinstance(target, ast.Tuple) else [(target, value)]:
            if not isinstance(name, ast.Name):
                raise ScriptError("only a name can be assigned outside a function")
            names[name.id] = item


def _standalone(text: str) -> tuple[Source, ast.expr, Evaluator]:
    source = _source(text, "<text>")
    node = _tree(source, text, "eval").body
    _check_depth(source, node)
    return source, node, Evaluator({"T": sys.modules["tilewright.script"]}, trusted=False)


def parse_expression(text: str, names: Mapping[str, Expr]) -> Expr:
    source, node, evaluate = _standalone(text)
    evaluate.names.update(names)
    with _reading(source.span(1)):
        return expression(evaluate(node))


def parse_index_map(text: str, sizes: Mapping[str, Expr]) -> IndexMap:
    source, node, evaluate = _standalone(text)
    if not isinstance(node, ast.Lambda):
        raise ScriptError("expected an index map such as `lambda i, j: (j, i)`", source.span(1))
    inputs = tuple(Var(argument.arg) for argument in node.args.args)
    evaluate.names.update({**sizes, **{var.name: var for var in inputs}})
    with _reading(source.span(1)):
        return IndexMap(inputs, tuple(map(index, evaluate(node.body))))
