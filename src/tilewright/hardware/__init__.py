"""What the machine is: the one source of vector widths, registers, caches and thread counts."""

from tilewright.hardware.cpu import CpuTarget, cpu_target, host_cpu
from tilewright.hardware.threads import thread_count

__all__ = ["CpuTarget", "cpu_target", "host_cpu", "thread_count"]
