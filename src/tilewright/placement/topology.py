"""Which devices can work together, and how fast they talk."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from tilewright.hardware import AcceleratorProfile
from tilewright.hardware.profiles import NETWORK_BANDWIDTH, PCIE_BANDWIDTH


class Link(NamedTuple):
    bandwidth: float
    latency: float
    name: str

    def send(self, size: float) -> float:
        return self.latency + size / self.bandwidth

    def all_to_all(self, size: float, devices: int) -> float:
        """Seconds for each device to spread `size` bytes over the others; also those of an all-gather."""
        return self.latency * math.log2(devices) + (devices - 1) / devices * size / self.bandwidth

    def all_reduce(self, size: float, devices: int) -> float:
        return 2 * self.all_to_all(size, devices)


_FAST_LATENCY = 2.5e-6
_PCIE, _NETWORK = Link(PCIE_BANDWIDTH, 10e-6, "pcie"), Link(NETWORK_BANDWIDTH, 15e-6, "network")


def link_between(devices: Sequence[AcceleratorProfile]) -> Link:
    """The best link that joins all the devices."""
    first = devices[0]
    bandwidth, linked, together = first.link_bandwidth, first.link_group is not None, True
    for device in devices[1:]:
        bandwidth = min(bandwidth, device.link_bandwidth)
        linked, together = linked and device.link_group == first.link_group, together and device.node == first.node
    if linked:
        return Link(bandwidth or PCIE_BANDWIDTH, _FAST_LATENCY, first.link)
    if not together:
        return _NETWORK
    return _PCIE._replace(name="host memory") if first.kind == "cpu" else _PCIE


class Rating(NamedTuple):
    """What each device of a tensor group can do. The weakest sets the pace."""

    room: int
    bandwidth: float
    flops: float
    link: Link


def weakest(ratings: Iterable[Rating]) -> Rating:
    distinct = set(ratings)
    return distinct.pop() if len(distinct) == 1 else Rating(*map(min, zip(*distinct, strict=True)))


class Group(NamedTuple):
    """The devices that split one layer between them."""

    devices: tuple[AcceleratorProfile, ...]
    rating: Rating
    flaw: str | None


def split_by(
    devices: Iterable[AcceleratorProfile], key: Callable[[AcceleratorProfile], Hashable]
) -> list[list[AcceleratorProfile]]:
    parts = defaultdict(list)
    for device in devices:
        parts[key(device)].append(device)
    return list(parts.values())


def pools(devices: Sequence[AcceleratorProfile]) -> list[list[AcceleratorProfile]]:
    """The sets of devices that one runtime can drive together. The CPU is one only if there is no accelerator."""
    accelerators = [device for device in devices if device.kind != "cpu"]
    return split_by(accelerators or devices, lambda device: (device.kind, device.partition))


def _make(device: AcceleratorProfile) -> Hashable:
    return device.model, device.memory_bytes


def _island(device: AcceleratorProfile) -> tuple[int, int]:
    return (-1, device.node) if device.link_group is None else (device.link_group, -1)


def tensor_groups(
    pool: list[AcceleratorProfile], degree: int, room: Callable[[AcceleratorProfile], int], arithmetic: str
) -> list[list[Group]]:
    """Ways to cut a pool into groups: first of like devices on one link; then, if that gives more, of any devices."""

    def group(members: list[AcceleratorProfile]) -> Group:
        bandwidth, flops = map(min, zip(*(device.rates(arithmetic) for device in members), strict=True))
        link, flaw = link_between(members), None
        if len(set(map(_make, members))) > 1:
            flaw = "it splits tensors evenly over unlike devices"
        elif len(set(map(_island, members))) > 1:
            flaw = f"its tensor groups would talk over {'the network' if link is _NETWORK else 'PCIe'} in every layer"
        devices = tuple(sorted(members, key=lambda device: device.index))
        return Group(devices, Rating(min(map(room, members)), bandwidth, flops, link), flaw)

    def cut(devices: list[AcceleratorProfile]) -> list[Group]:
        return [group(devices[start : start + degree]) for start in range(0, len(devices) - degree + 1, degree)]

    roomiest = sorted(pool, key=lambda device: -room(device))
    sound = [each for part in split_by(roomiest, lambda device: (_make(device), _island(device))) for each in cut(part)]
    if len(sound) == len(pool) // degree:
        return [sound]
    return [sound, cut(sorted(roomiest, key=lambda device: (-(device.memory_bytes or 0), _island(device))))]
