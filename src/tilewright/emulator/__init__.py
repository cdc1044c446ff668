"""Runs PTX on the CPU, finds what would be undefined on a GPU, and counts memory traffic."""

from tilewright.emulator.execution import Module, run
from tilewright.emulator.faults import KernelFault, UnsupportedPtx
from tilewright.emulator.report import LineCounts, Report

__all__ = ["KernelFault", "LineCounts", "Module", "Report", "UnsupportedPtx", "run"]
