"""Small kernels for the emulator: written in PTX, or compiled from LLVM IR."""

import functools

import llvmlite.binding as llvm
import numpy as np

from tilewright import emulator


def kernel(body, parameters="a out"):
    """`%t` is the thread, `%b` the block, `%own` the thread's word of the shared array `tile`.

    Each pointer parameter is in a register of its name, and `%NAME_t` points to the thread's word of it. The body's
    lines are numbered from 1.
    """
    names = parameters.split()
    setup = "".join(
        f".reg .b64 %{n}, %{n}_t; ld.param.u64 %{n}, [{n}]; mad.wide.u32 %{n}_t, %t, 4, %{n};\n" for n in names
    )
    lines = "".join(f".loc 1 {number} 0\n{line}\n" for number, line in enumerate(body.strip().splitlines(), 1))
    return f""".version 8.0
.target sm_80
.address_size 64
.file 1 "example.py"
.visible .entry main({", ".join(f".param .u64 {name}" for name in names)}) {{
.shared .align 16 .b8 tile[8192];
.reg .b32 %t, %b, %own, %base, %r<20>; .reg .b64 %rd<8>; .reg .pred %p<4>;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %base, tile; mad.lo.u32 %own, %t, 4, %base;
{setup}{lines}ret;
}}"""


def run(body, a=None, *, threads=64, blocks=1, outputs=None):
    """The output words and the report."""
    a = np.arange(4096, dtype=np.int32) if a is None else a
    out = np.full(outputs or threads, -7, np.int32)
    return out, emulator.run(kernel(body), "main", blocks, threads, [a, out])


@functools.cache
def machine(architecture):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=architecture, features="+ptx80")


def elementwise(body, source, result, *arrays, dtype, architecture="sm_80"):
    """Apply LLVM instructions from `%a`, `%b`, `%c` to `%r`, a thread for each row of the arrays."""
    names = "abc"[: len(arrays)]
    loads = "".join(
        f"%{n}.at = getelementptr {source}, ptr %{n}.all, i32 %t\n%{n} = load {source}, ptr %{n}.at\n" for n in names
    )
    text = f"""target triple = "nvptx64-nvidia-cuda"
define ptx_kernel void @main({"".join(f"ptr %{n}.all, " for n in names)}ptr %out) {{
%t = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
{loads}{body}
%at = getelementptr {result}, ptr %out, i32 %t
store {result} %r, ptr %at
ret void
}}"""
    out = np.zeros(arrays[0].shape, dtype)
    emulator.run(machine(architecture).emit_assembly(llvm.parse_assembly(text)), "main", len(out), 1, [*arrays, out])
    return out
