import shlex
import sys

import pytest

from tilewright.hardware.probes import probe_all
from tilewright.hardware.probes.host import Host


class Machine:
    """A made-up machine: a folder for its files, and shell scripts for its vendor tools."""

    def __init__(self, root):
        self.root, self.tools = root, root / "bin"
        self.tools.mkdir()
        self.write("proc/meminfo", f"MemTotal: {256 << 20} kB\nMemAvailable: {200 << 20} kB\n")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def pci(self, address, vendor, device, kind="0x030000", **files):
        for name, text in {"vendor": vendor, "device": device, "class": kind, **files}.items():
            self.write(f"sys/bus/pci/devices/{address}/{name}", f"{text}\n")

    def script(self, name, body):
        self.write(f"bin/{name}", f"#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n")
        (self.tools / name).chmod(0o755)

    def tool(self, name, answers):
        """`answers` maps a shell pattern of the arguments to what is printed."""
        cases = "".join(f"{pattern}) printf %s {shlex.quote(text)};;\n" for pattern, text in answers.items())
        self.script(name, f'case "$*" in\n{cases}*) exit 1;;\nesac')

    def detect(self, timeout=20.0, platform="linux", **environment):
        """The accelerators. The CPU and the warnings are kept as attributes."""
        host = Host(self.root, {"PATH": str(self.tools), **environment}, platform, timeout)
        (self.cpu, *devices), self.warnings = probe_all(host)
        return devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    return Machine(tmp_path)
