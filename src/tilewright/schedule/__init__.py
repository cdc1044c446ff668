"""Schedules. Each primitive is a function from IR to IR, in a file with its family; `Schedule` records the calls."""

from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import Trace

__all__ = ["Schedule", "Trace"]
