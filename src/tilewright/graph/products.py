"""Calls of the operator library's kernels: products with any elementwise epilogue, and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.backends.library import AttentionSizes, Cases
from tilewright.driver.variants import cases_at
from tilewright.graph import nodes
from tilewright.graph.calls import Call, Packing
from tilewright.graph.machines import library_of, panels_for
from tilewright.graph.terms import Apply, Read, Term, applied, read_of, reads, reductions_in, tensor_of, with_reads
from tilewright.ir.expr import TRUE, Const, Expr
from tilewright.ir.sizes import product
from tilewright.kernels.attention import Attention
from tilewright.kernels.convolution import window_gemm_function
from tilewright.kernels.epilogues import Epilogue
from tilewright.kernels.formats import FORMATS
from tilewright.kernels.gemm import Gemm
from tilewright.kernels.integer_gemm import integer_gemm_function
from tilewright.kernels.packed_rows import routed_cases, rows_function
from tilewright.kernels.panels import WHOLE_BYTES, parts_of
from tilewright.runtime.program import Build, Storage, Tensor


@dataclass(frozen=True)
class _Formula:
    """A term whose reads have an argument's number as their offset."""

    term: Term

    def __call__(self, *arguments: Expr) -> Expr:
        def value(term: Term) -> Expr:
            if isinstance(term, Apply):
                return applied(term, [value(operand) for operand in term.operands])
            assert isinstance(term, Read | Const)
            return arguments[term.offset] if isinstance(term, Read) else term

        return value(self.term)


def is_dense_along(view: Tensor, axis: int) -> bool:
    return bool(view.strides[axis] == 1 or view.shape[axis] == 1)


def _in_order(matrix: Tensor) -> Tensor:
    """With its last two axes in the order that they have in memory."""
    if is_dense_along(matrix, -1):
        return matrix
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (matrix.shape, matrix.strides))
    return matrix._replace(shape=shape, strides=strides)


def packing(weight: Tensor, dtype: str, build: Build, *, fitted: bool) -> Packing:
    """For a [..., n] view of a weight."""
    shape, strides = ((each[-1], *each[:-1]) for each in (weight.shape, weight.strides))
    panels = panels_for(build)
    dtype = panels.integer_types[1] if dtype == WHOLE_BYTES else dtype
    columns = panels.columns(dtype, shape[0] if fitted else None, build.siblings)
    parts = [
        Storage(each.dtype, product(each.shape)) for each in parts_of(shape[0], product(shape[1:]), dtype, columns)
    ]
    source = weight._replace(shape=shape, strides=strides)
    return Packing(source, dtype, columns, parts[0], parts[1] if parts[1:] else Storage("float32", shape[0]))


def panels_of(weight: Packing) -> list[Tensor]:
    return [Tensor.dense(at, part.shape) for at, part in zip((weight.panels, weight.scale), weight.parts, strict=False)]


def indexed_call(
    node: nodes.RoutedMatmul | nodes.PackedRows,
    weight: Packing,
    others: Sequence[Tensor],
    target: Tensor,
    build: Build,
) -> Call:
    """`others` are the rows, if the node has any, and the indices."""
    *rows, indices = others
    if not rows:
        cases: Cases = ((TRUE, rows_function(weight.dtype, weight.columns)),)
    elif weight.dtype in FORMATS:
        cases = library_of(build).gemm(Gemm("float32", weight.dtype, routed=True))
    else:
        cases = routed_cases(weight.dtype, weight.columns)
    cases = cases_at(cases, m=target.shape[0])
    return Call(cases, (*rows, *panels_of(weight), indices, target), "experts" if rows else "embedding", (node.origin,))


@dataclass(frozen=True)
class Pending:
    """A kernel that has not been called yet, so that what uses its result can still join it, as its epilogue."""

    result: Tensor
    arguments: Sequence[Tensor]
    cases: Callable[[Epilogue, Tensor], Cases]
    kind: str
    origins: tuple[str, ...]

    def can_fuse(self, term: Term, target: Tensor) -> bool:
        """Whether the term, in the result's shape, can be the epilogue."""
        last = len(target.shape) - 1
        return (
            is_dense_along(target, last)
            and not reductions_in(term)
            and all(
                read == read_of(self.result)
                if read.storage is self.result.storage
                else read.storage and not read.lookups and read.strides.get(last, 0) in (0, 1)
                for read in reads(term)
            )
        )

    def call(self, term: Term, target: Tensor, origins: Sequence[str] = ()) -> Call:
        *rows, n = target.shape
        others = [read for read in reads(term) if read.storage is not self.result.storage]
        numbers = {read: number for number, read in enumerate([read_of(self.result), *others])}
        formula = _Formula(with_reads(term, lambda read: Read(read.dtype, None, numbers[read], ())))
        kinds = [(read.dtype, len(rows) in read.strides) for read in others]
        views = [tensor_of(read, (*rows, n if wide else 1)) for read, (_, wide) in zip(others, kinds, strict=True)]
        cases, joined = (
            self.cases(Epilogue(formula, tuple(kinds), term.dtype), target),
            dict.fromkeys([*self.origins, *origins]),
        )
        return Call(cases, (*self.arguments, *views, target), self.kind, tuple(joined))


def _waiting(
    spec: Gemm, cases: Callable[[Gemm], Cases], arguments: Sequence[Tensor], result: Tensor, kind: str, origin: str
) -> Pending:
    def with_epilogue(epilogue: Epilogue, target: Tensor) -> Cases:
        return cases_at(cases(replace(spec, epilogue=epilogue)), m=target.shape[-2])

    return Pending(result, arguments, with_epilogue, kind, (origin,))


def _packed_spec(dtype: str, weight: Packing, build: Build) -> Gemm:
    spec, (n, *depth) = Gemm(dtype, weight.dtype, panel=weight.columns), weight.source.shape
    return spec if weight.dtype in FORMATS else panels_for(build).sized(spec, n, product(depth))


def float_product(x: Tensor, weight: Tensor | Packing, result: Tensor, origin: str, build: Build) -> Pending:
    if isinstance(weight, Packing):
        spec, weights, kind = _packed_spec(x.storage.dtype, weight, build), panels_of(weight), "linear"
    else:
        spec = Gemm(x.storage.dtype, weight.storage.dtype, weight_axes="kn" if is_dense_along(weight, -1) else "nk")
        weights, kind = [_in_order(weight)], "matmul"
    spec = replace(spec, x_axes="mk" if is_dense_along(x, -1) else "km", batched=len(result.shape) > 2)
    return _waiting(spec, library_of(build).gemm, [_in_order(x), *weights], result, kind, origin)


def window_product(x: Tensor, weight: Packing, result: Tensor, origin: str, build: Build) -> Pending:
    """`x` is [batch, rows, columns, runs, length]."""
    spec = replace(_packed_spec(x.storage.dtype, weight, build), k=product(x.shape[3:]))

    def cases(each: Gemm) -> Cases:
        return ((TRUE, window_gemm_function(each, x.shape[3])),)

    return _waiting(spec, cases, [x, *panels_of(weight)], result, "convolution", origin)


def integer_product(rows: Sequence[Tensor], weight: Packing, result: Tensor, origin: str, build: Build) -> Pending:
    spec, arguments = _packed_spec(rows[0].storage.dtype, weight, build), [*rows, *panels_of(weight)]

    def cases(each: Gemm) -> Cases:
        return library_of(build).by_sizes(integer_gemm_function(each))

    return _waiting(spec, cases, arguments, result, "linear int8", origin)


def attention_call(node: nodes.Attention, operands: Sequence[Tensor], target: Tensor, build: Build) -> Call:
    """The operands are q, k, v and perhaps a mask, each dense along its last axis or, for a mask, constant along it."""
    q, k, v, *masks = operands
    spec = Attention(node.dtype, node.dim, node.value_dim, node.group, node.causal)
    if k.storage.dtype != node.dtype:
        spec = replace(spec, cache_dtype=k.storage.dtype)
    if node.spans:
        spec = replace(spec, spans=True)
    elif masks:
        (mask,) = masks
        varies = mask.strides[2] != 0, mask.strides[3] != 0
        lengths = (size if does else 1 for size, does in zip(mask.shape[2:], varies, strict=True))
        masks = [mask._replace(shape=(*mask.shape[:2], *lengths))]
        spec = replace(spec, mask_dtype=mask.storage.dtype, mask_varies=varies)
    batch, heads, queries = (size if isinstance(size, int) else None for size in q.shape[:3])
    sizes = AttentionSizes(batch, heads, queries)
    cases = cases_at(library_of(build).attention(spec, sizes, build.threads), queries=q.shape[2])
    scale = max(node.dim, 1) ** -0.5 if node.scale is None else float(node.scale)
    return Call(cases, (q, k, v, *masks, target, scale), "attention", (node.origin,))
