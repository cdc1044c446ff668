"""`tilewright devices`: what this machine has, or what the catalogue knows."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from tilewright.errors import printable
from tilewright.hardware import AcceleratorProfile, AcceleratorRegistry, DeviceSpec, device_catalogue
from tilewright.hardware.catalogue import CATALOGUE_VERSION
from tilewright.hardware.quantities import HardwareError, format_bytes


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns. One that is empty in every row is left out."""
    cells = [[printable(cell.replace("\n", " ")) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) if any(column[1:]) else 0 for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip())


def _rates(device: AcceleratorProfile | DeviceSpec) -> list[str]:
    flops = device.flops.get("bf16")
    return [f"{device.bandwidth / 1e9:,.0f}" if device.bandwidth else "", f"{flops / 1e12:,.4g}" if flops else ""]


def _row(device: AcceleratorProfile) -> list[str]:
    memory = "unknown" if device.memory_bytes is None else format_bytes(device.memory_bytes)
    return [
        device.name,
        device.model,
        memory + " (the host's)" * device.unified,
        "" if device.free_bytes is None else format_bytes(device.free_bytes),
        *_rates(device),
        "" if device.link_group is None else f"{device.link} group {device.link_group}",
        "" if device.numa_node is None else str(device.numa_node),
    ]


def _print_catalogue(as_json: bool) -> None:
    specs = device_catalogue().values()
    if as_json:
        print(json.dumps({"version": CATALOGUE_VERSION, "catalogue": [asdict(spec) for spec in specs]}, indent=2))
        return
    rows = [
        [
            spec.name,
            spec.kind,
            format_bytes(spec.memory_bytes),
            *_rates(spec),
            format_bytes(spec.on_chip_bytes) if spec.on_chip_bytes else "",
            f"{spec.link}, {spec.link_bandwidth / 1e9:g} GB/s" if spec.link_devices > 1 else "",
        ]
        for spec in specs
    ]
    print_table(["name", "kind", "memory", "GB/s", "TFLOP/s", "on chip", "link"], rows)


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, which `plan --hardware FILE` reads.")] = False,
    catalogue: Annotated[bool, typer.Option("--catalogue", help="List the devices known by name instead.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds that a vendor's tools may take.")] = 5.0,
) -> None:
    """List this machine's CPU and accelerators."""
    if catalogue:
        _print_catalogue(as_json)
        return
    if not 0 < timeout <= 3600:
        raise HardwareError(f"the timeout must be above 0 and at most 3600 seconds, got {timeout}")
    registry = AcceleratorRegistry.detect(timeout)
    if as_json:
        print(json.dumps(registry.to_json(), indent=2))
    else:
        header = ["device", "model", "memory", "free", "GB/s", "TFLOP/s", "link", "NUMA"]
        print_table(header, [_row(device) for device in registry])
        cpu = registry.profiles[0].details
        caches = ", ".join(f"L{level} {format_bytes(cpu[f'l{level}_bytes'])}" for level in (1, 2, 3))
        print(f"\nCPU: {cpu['llvm_name']}, {cpu['threads']} threads; {caches}; {' '.join(cpu['instruction_sets'])}")
        print("Rates are peak figures from the catalogue, and estimates for the CPU. None is measured.")
    for warning in registry.warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)
