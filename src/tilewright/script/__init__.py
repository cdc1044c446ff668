"""The kernel language. Import it as `from tilewright import script as T`."""

from tilewright.ir import expr as _expr
from tilewright.script import language as _language
from tilewright.script.language import (
    Buffer,
    alloc_buffer,
    block,
    cast,
    grid,
    if_then_else,
    infinity,
    isnan,
    match_buffer,
    max_value,
    min_value,
    reinterpret,
    thread_binding,
    truncdiv,
    truncmod,
)
from tilewright.script.source import ir_module, parse, prim_func

bool = _language.ScalarType("bool")
int8, int16, int32, int64 = (_language.ScalarType(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_language.ScalarType(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, bfloat16, float32, float64 = map(_language.ScalarType, ("float16", "bfloat16", "float32", "float64"))
handle = _language.Handle()
let = _language.LetType()
axis = _language.Axes()

serial = _language.loops_of("serial")
parallel = _language.loops_of("parallel")
vectorized = _language.loops_of("vectorized")
unroll = _language.loops_of("unroll")

init, where, reads, writes = map(_language.directive, ("init", "where", "reads", "writes"))
block_attr, func_attr = map(_language.directive, ("block_attr", "func_attr"))
evaluate, prefetch = map(_language.directive, ("evaluate", "prefetch"))
sblock, sblock_attr, sblock_alloc_buffer, assume = block, block_attr, alloc_buffer, evaluate

exp, log, tanh, erf, sigmoid, gelu = map(_language.unary, ("exp", "log", "tanh", "erf", "sigmoid", "gelu"))
sqrt, rsqrt, sin, cos, abs = map(_language.unary, ("sqrt", "rsqrt", "sin", "cos", "abs"))
floor, ceil, trunc, round, bitwise_not = map(_language.unary, ("floor", "ceil", "trunc", "round", "not"))
min, max, pow, floordiv, floormod = map(_language.chain, ("min", "max", "pow", "floordiv", "floormod"))
bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right = map(_language.chain, ("and", "or", "xor", "shl", "shr"))
And, Or, Not = _language.logical("and"), _language.logical("or"), _language.logical_not
Cast, Select, fabs, ceildiv = _language.cast_to, if_then_else, abs, _expr.ceildiv
likely = meta_var = _language.unchanged

__all__ = [
    "And",
    "Buffer",
    "Cast",
    "Not",
    "Or",
    "Select",
    "abs",
    "alloc_buffer",
    "assume",
    "axis",
    "bfloat16",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "block",
    "block_attr",
    "bool",
    "cast",
    "ceil",
    "ceildiv",
    "cos",
    "erf",
    "evaluate",
    "exp",
    "fabs",
    "float16",
    "float32",
    "float64",
    "floor",
    "floordiv",
    "floormod",
    "func_attr",
    "gelu",
    "grid",
    "handle",
    "if_then_else",
    "infinity",
    "init",
    "int8",
    "int16",
    "int32",
    "int64",
    "ir_module",
    "isnan",
    "let",
    "likely",
    "log",
    "match_buffer",
    "max",
    "max_value",
    "meta_var",
    "min",
    "min_value",
    "parallel",
    "parse",
    "pow",
    "prefetch",
    "prim_func",
    "reads",
    "reinterpret",
    "round",
    "rsqrt",
    "sblock",
    "sblock_alloc_buffer",
    "sblock_attr",
    "serial",
    "shift_left",
    "shift_right",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "thread_binding",
    "trunc",
    "truncdiv",
    "truncmod",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "vectorized",
    "where",
    "writes",
]  # fmt: skip
