"""`tw.tune`: its settings, checked and handed to a session."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from tilewright.driver.compiler import plain_function
from tilewright.driver.recipes import checked
from tilewright.driver.sized import at_sizes, sizes_of
from tilewright.errors import TargetError
from tilewright.hardware import CpuTarget, GpuTarget, target_of, thread_count
from tilewright.schedule import Schedule
from tilewright.store import records
from tilewright.tuning.checking import example_arguments
from tilewright.tuning.errors import TuningError, require_amounts, require_counts
from tilewright.tuning.results import Point, Trial, TuneResult
from tilewright.tuning.sampled import SampledSpace
from tilewright.tuning.session import Session
from tilewright.tuning.spaces import RuleSpace
from tilewright.tuning.workshop import CpuWorkshop, Workshop


def tune(
    func: object,
    budget: float = 10.0,
    *,
    args: Sequence[Any] | Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    schedule: Callable[[Schedule], object] | None = None,
    start: Point | None = None,
    target: str | CpuTarget | GpuTarget = "cpu",
    max_trials: int | None = None,
    timeout: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
    fresh: bool = False,
    on_trial: Callable[[Trial], object] | None = None,
) -> TuneResult:
    """Search for `budget` seconds for a faster schedule, and store it for `tw.jit`.

    args: example arguments, in order or by name. They fix symbolic sizes and supply index data, and are only read.
    sizes: symbolic sizes by name, for arguments that are made up.
    schedule: a function that applies primitives, sampling ones among them, to the `Schedule` that it is given.
        Without it, the search is over the parameters of the automatic schedule.
    start: values of those parameters to start from, in place of the automatic ones.
    target: the host's CPU, or a CUDA target, whose candidates are timed with the device's events.
    timeout: seconds allowed to build, or to run, one candidate. The default follows the automatic schedule's times.
    fresh: ignore what is stored. Otherwise a search that is unfinished or had a smaller budget goes on, and any
        other is reused without measuring.

    Ctrl-C ends the search and returns the best so far, with `interrupted` set.
    """
    began = time.monotonic()
    require_amounts(
        budget=budget, **{k: v for k, v in {"timeout": timeout, "rtol": rtol or None}.items() if v is not None}
    )
    require_counts(max_trials=1 if max_trials is None else max_trials)
    require_counts(least=0, seed=seed)
    if schedule is not None and (start is not None or not callable(schedule)):
        raise TuningError("schedule must be a function that takes a Schedule, and cannot be combined with start")
    function, machine, threads = plain_function(func), target_of(target), thread_count()
    make_workshop: Callable[..., Workshop] = CpuWorkshop
    if isinstance(machine, GpuTarget):
        from tilewright.tuning.gpu_workshop import GpuWorkshop, on_the_host

        args, ordinal = on_the_host(machine, args)
        make_workshop = partial(GpuWorkshop, ordinal=ordinal)
    elif refusal := machine.why_not_runnable():
        raise TargetError(f"cannot tune for {machine.name} on this machine: {refusal}")
    checked(function)
    arguments = example_arguments(function, args, sizes, seed)
    known = sizes_of(function, arguments)
    rules, fixed = RuleSpace(function, machine, threads), at_sizes(function, known)
    space = RuleSpace(fixed, machine, threads, start) if schedule is None else SampledSpace(fixed, schedule)
    running = 1 if isinstance(machine, GpuTarget) else threads
    key = records.Key(records.function_digest(function), records.target_name(machine), running, known)
    with closing(make_workshop(function, machine, threads, [rules, space], arguments, rtol)) as workshop:
        search = Session(key, rules, space, workshop, began, float(budget), timeout, on_trial)
        try:
            search.run(max_trials, seed, fresh)
        except KeyboardInterrupt:
            workshop.close()
            search.interrupt()
    return search.result()
