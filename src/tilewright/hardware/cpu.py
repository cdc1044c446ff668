"""Descriptions of CPUs: the host's as detected, and others by their LLVM name."""

from __future__ import annotations

import contextlib
import difflib
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import ClassVar

import llvmlite.binding as llvm

from tilewright.errors import TargetError

KIB = 1024


@dataclass(frozen=True)
class CpuTarget:
    """A CPU to generate code for. Code uses only the instructions in `features`; `name` guides their scheduling."""

    name: str
    triple: str
    features: frozenset[str]
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    l3_bytes: int = 8192 * KIB
    line_bytes: int = 64
    backend: ClassVar[str] = "cpu"

    @property
    def family(self) -> str:
        """CPUs of one family have the same vector registers, so a schedule that suits one is sensible on the rest."""
        return f"{self.architecture}/{8 * self.vector_bytes}/"

    @property
    def summary(self) -> str:
        """What the code is made of, in a few words."""
        return f"{8 * self.vector_bytes}-bit vectors"

    @property
    def llvm_options(self) -> dict[str, str]:
        """The baseline CPU plus exactly the listed features: a name alone may imply some that a hypervisor hides."""
        features = ",".join(f"+{feature}" for feature in sorted(self.features))
        baseline = "x86-64" if self.architecture == "x86_64" else "generic"
        return {"cpu": baseline, "features": features, "reloc": "pic", "codemodel": "small"}

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def system(self) -> str:
        """The operating system, which decides the object format and the C library's constants."""
        return "macOS" if "apple" in self.triple else self.triple.split("-")[2].capitalize()

    @property
    def vector_bytes(self) -> int:
        return 64 if {"avx512f", "avx512bw"} <= self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.architecture == "aarch64" else 16

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.architecture == "aarch64"

    @property
    def has_mask_registers(self) -> bool:
        return "avx512vl" in self.features

    def lanes(self, element_bytes: int) -> int:
        """How many elements of this size fill a vector register."""
        return self.vector_bytes // element_bytes

    def why_not_runnable(self) -> str | None:
        """What keeps this machine from running the target's code, or None if nothing does."""
        host = host_cpu()
        if self.architecture != host.architecture:
            return f"it is {self.architecture} code, and this machine is {host.architecture}"
        if self.system != host.system:
            return f"it is {self.system} code, and this machine runs {host.system}"
        missing = sorted(self.features - host.features)
        return f"this CPU ({host.name}) lacks {', '.join(missing)}" if missing else None


_V1 = frozenset({"sse", "sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_NEON = frozenset({"neon", "fp-armv8"})
# Architecture, instructions, L1 and L2 in KiB, and the LLVM names that share them.
_FAMILIES = [
    ("x86_64", _V1, 32, 256, "x86-64 core2 penryn k8"),
    ("x86_64", _V2, 32, 256, "x86-64-v2 nehalem westmere silvermont goldmont tremont"),
    ("x86_64", _V2 | {"avx"}, 32, 256, "sandybridge ivybridge"),
    ("x86_64", _V3, 32, 256, "x86-64-v3 haswell broadwell skylake"),
    ("x86_64", _V3, 32, 512, "znver1 znver2 znver3"),
    ("x86_64", _V3 | {"avxvnni"}, 48, 1280, "alderlake raptorlake meteorlake arrowlake sierraforest"),
    ("x86_64", _V4, 32, 1024, "x86-64-v4 skylake-avx512"),
    ("x86_64", _V4 | {"avx512vnni"}, 32, 1024, "cascadelake"),
    ("x86_64", _V4 | {"avx512vnni", "avx512bf16"}, 32, 1024, "cooperlake znver4 znver5"),
    ("x86_64", _V4 | {"avx512vnni"}, 48, 1280, "icelake-client icelake-server tigerlake"),
    ("x86_64", _V4 | {"avx512vnni"}, 48, 2048, "sapphirerapids emeraldrapids graniterapids"),
    ("aarch64", _NEON, 32, 512, "generic cortex-a53 cortex-a57 cortex-a72"),
    ("aarch64", _NEON | {"dotprod"}, 64, 1024, "cortex-a76 cortex-a78 neoverse-n1"),
    ("aarch64", _NEON | {"dotprod", "i8mm", "bf16"}, 64, 1024, "neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2"),
    ("aarch64", _NEON | {"dotprod"}, 128, 3072, "apple-m1 apple-m2 apple-m3 apple-m4"),
]
# Linux's names for the Arm features that the rules use, with LLVM's. LLVM's own detection leaves some out.
_ARM_FLAGS = {"asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
_TRIPLES = {"Linux": "{}-unknown-linux-gnu", "macOS": "{}-apple-macosx11.0.0"}


def _host_caches() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if (folder / "type").read_text().strip() != "Instruction":
                sizes[int((folder / "level").read_text())] = int((folder / "size").read_text().strip("K\n")) * KIB
    return sizes


def _arm_features() -> frozenset[str] | None:
    """Those that Linux lists for every core, or None where there is no such list."""
    try:
        cores = re.findall(r"(?m)^Features\s*:(.*)", Path("/proc/cpuinfo").read_text(errors="replace"))
    except OSError:
        return None
    shared = (name for flag, name in _ARM_FLAGS.items() if all(flag in core.split() for core in cores))
    return frozenset(shared) if cores else None


@cache
def host_cpu() -> CpuTarget:
    """The CPU that this process runs on."""
    name, triple = llvm.get_host_cpu_name(), llvm.get_process_triple()
    features = frozenset[str]()
    with contextlib.suppress(RuntimeError):
        features = frozenset(feature for feature, present in llvm.get_host_cpu_features().items() if present)
    target, usual = CpuTarget(name, triple, features), frozenset[str]()
    for architecture, known, l1, l2, names in _FAMILIES:
        if name in names.split() and architecture == target.architecture:
            target, usual = CpuTarget(name, triple, features or known, l1 * KIB, l2 * KIB), known
    if target.architecture == "aarch64":
        listed = _arm_features()
        found = features | usual if listed is None else features.difference(_ARM_FLAGS.values()) | listed
        target = replace(target, features=found | _NEON)
    caches = _host_caches()
    return replace(target, **{f"l{level}_bytes": size for level, size in caches.items() if level <= 3 and size})  # type: ignore[arg-type]


def _triple(architecture: str, name: str, asked: str) -> str:
    """By default the system is this machine's if the CPU could be this machine's, and else the CPU's usual one."""
    host, systems = host_cpu(), {system.lower(): system for system in _TRIPLES}
    if asked and asked.lower() not in systems:
        raise TargetError(f"unknown system {asked!r}; expected {' or '.join(systems)}")
    is_apple = name.startswith("apple")
    is_like_host = architecture == host.architecture and not name.startswith(("neoverse", "cortex"))
    system = systems[asked.lower()] if asked else host.system if is_like_host else "macOS" if is_apple else "Linux"
    return (
        host.triple
        if (architecture, system) == (host.architecture, host.system)
        else _TRIPLES[system].format(architecture)
    )


def cpu_target(target: str | CpuTarget = "cpu") -> CpuTarget:
    """The CPU that "cpu", "llvm", "cpu:<LLVM name>" or "cpu:<LLVM name>:<linux or macos>" stands for."""
    if isinstance(target, CpuTarget):
        return target
    kind, _, name = str(target).replace(" -mcpu=", ":").partition(":")
    if kind not in ("cpu", "llvm"):
        problem = f"{target!r} is not a CPU" if kind.startswith("cuda") else f"unknown target {target!r}"
        raise TargetError(f'{problem}; expected "cpu" or "cpu:<LLVM cpu name>"')
    host, (name, _, system) = host_cpu(), name.partition(":")
    for architecture, features, l1, l2, names in _FAMILIES:
        if name in names.split():
            return CpuTarget(name, _triple(architecture, name, system), features, l1 * KIB, l2 * KIB)
    if name in ("", "native", host.name):
        return replace(host, triple=_triple(host.architecture, name, system)) if system else host
    known = [each for *_, names in _FAMILIES for each in names.split()]
    close = difflib.get_close_matches(name, known) or ["x86-64", "x86-64-v3", "x86-64-v4", "neoverse-v2"]
    raise TargetError(f"unknown CPU {name!r}; try {', '.join(close)}")
