"""What a search can vary, and the space of the automatic schedule's parameters."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.autoschedule import plan_schedule
from tilewright.autoschedule.knobs import ContractionShape, Knobs
from tilewright.hardware import CpuTarget, GpuTarget
from tilewright.ir.stmt import PrimFunc
from tilewright.schedule import Schedule
from tilewright.tuning import cost
from tilewright.tuning.errors import TuningError
from tilewright.tuning.results import Point, Trial, identity


@dataclass(frozen=True)
class Draw:
    """What scheduling at a requested point showed: every parameter's value, and what else each could be."""

    parameters: Point
    domains: Mapping[str, list[Any]]
    defaults: Point = field(default_factory=dict)
    products: tuple[ContractionShape, ...] = ()


class Space(ABC):
    """`schedule` runs in a worker. The rest runs in the searching process, on what `learn` has been shown."""

    def __init__(self, func: PrimFunc, origin: str, fingerprint: str, first_request: Point) -> None:
        self.func = func
        self.origin, self.fingerprint, self.first_request = origin, fingerprint, first_request
        self.repeats = 0
        """How many requests in a row have led to points that were tried before."""

    @abstractmethod
    def schedule(self, request: Point) -> tuple[Schedule, Draw]: ...

    @abstractmethod
    def alternatives(self, name: str, point: Point) -> list[Any]: ...

    @abstractmethod
    def learn(self, draw: Draw) -> None: ...

    def request(self, parent: Point, changes: Point) -> Point:
        return {**parent, **changes}

    def random_requests(self, chance: random.Random, count: int, trials: Sequence[Trial], stuck: bool) -> list[Point]:
        """Up to `count` requests that start from no earlier trial. With `stuck`, there is nothing else to try."""
        return []

    def objection(self, parent: Point, changes: Point) -> str | None:
        """Why the changed point is not worth building."""
        return None

    def estimate(self, parent: Point, changes: Point) -> float:
        """The modelled time of the changed point, in any fixed unit."""
        return 1.0


class RuleSpace(Space):
    """The choices that the automatic rules made, each named `<block>.<knob>`."""

    def __init__(self, func: PrimFunc, target: CpuTarget | GpuTarget, threads: int, start: Point | None = None) -> None:
        start = {} if start is None else start
        if not isinstance(start, Mapping) or not all(isinstance(value, int | str) for value in start.values()):
            raise TuningError(f"start must map the names of parameters to whole numbers or strings, got {start!r}")
        origin = "the rules' parameters" + " from a given start" * bool(start)
        super().__init__(func, origin, identity(dict(start)), dict(start))
        self._target, self._threads = target, threads
        self._draws: dict[str, Draw] = {}

    def schedule(self, request: Point) -> tuple[Schedule, Draw]:
        knobs = Knobs(request)
        if isinstance(self._target, GpuTarget):
            from tilewright.autoschedule.gpu import plan_gpu_schedule

            schedule, _ = plan_gpu_schedule(self.func, self._target, knobs)
        else:
            schedule, _ = plan_schedule(self.func, self._target, self._threads, knobs)
        defaults = {name: knob.default for name, knob in knobs.space.items()}
        parameters = {name: request.get(name, default) for name, default in defaults.items()}
        domains = {name: list(knob.candidates) for name, knob in knobs.space.items()}
        return schedule, Draw(parameters, domains, defaults, tuple(knobs.contractions))

    def learn(self, draw: Draw) -> None:
        if not self._draws and (unknown := [name for name in self.first_request if name not in draw.parameters]):
            known = ", ".join(draw.parameters) or "none"
            raise TuningError(f"start names the parameter {unknown[0]!r}, but the schedule's are: {known}")
        self._draws[identity(draw.parameters)] = draw

    def _draw(self, point: Point) -> Draw:
        """For a point that only the store remembers, a draw with the same parameters stands in."""
        alike = (draw for draw in self._draws.values() if draw.parameters.keys() == point.keys())
        return self._draws.get(identity(point)) or next(alike, Draw(point, {}))

    def alternatives(self, name: str, point: Point) -> list[Any]:
        return [value for value in self._draw(point).domains.get(name, ()) if value != point[name]]

    def request(self, parent: Point, changes: Point) -> Point:
        """Choices that the parent left to the rules stay open, so that cache blocks follow a new register tile."""
        # A block's other parameters mean something else in its other form.
        reformed = tuple(name.removesuffix("form") for name in changes if name.endswith(".form"))
        defaults = self._draw(parent).defaults
        chosen = {name: value for name, value in parent.items() if value != defaults.get(name)} | dict(changes)
        return {
            name: value for name, value in chosen.items() if name.endswith(".form") or not name.startswith(reformed)
        }

    def objection(self, parent: Point, changes: Point) -> str | None:
        draw, cpu = self._draw(parent), self._target
        if isinstance(cpu, GpuTarget):
            return None
        for product in draw.products:
            own, usual = (cost.Tiling.of(product, point) for point in ({**parent, **changes}, draw.defaults))
            # The rules know their own kernels best, so the model overrules only what they would not do.
            if (found := cost.objection(product, own, cpu)) and not cost.objection(product, usual, cpu):
                return found
        return None

    def estimate(self, parent: Point, changes: Point) -> float:
        point, products, cpu = {**parent, **changes}, self._draw(parent).products, self._target
        if isinstance(cpu, GpuTarget):
            return 1.0
        return math.fsum(cost.cycles(each, cost.Tiling.of(each, point), cpu) for each in products) or 1.0
