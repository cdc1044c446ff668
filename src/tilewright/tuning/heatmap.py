"""A search's trials as an SVG heat map over two of its parameters."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from html import escape

from tilewright.errors import printable
from tilewright.tuning.results import Trial

_WIDTH, _HEIGHT, _LEFT, _TOP = 76, 30, 120, 84
_SLOWER, _EVEN, _FASTER = (230, 140, 70), (245, 245, 245), (70, 140, 215)
_ABSENT = "-"


def _label(value: object) -> str:
    return "×".join(map(str, value)) if isinstance(value, list) else str(value)


def _order(value: object) -> tuple[list[float], str]:
    parts = value if isinstance(value, list) else [value]
    return [part for part in parts if isinstance(part, int | float)], str(value)


def _telling_parameters(trials: Sequence[Trial]) -> list[str]:
    """The parameters, starting with those whose values differ most in the best speed that they allow."""
    best: dict[str, dict[str, float]] = {}
    for trial in trials:
        for name, value in trial.parameters.items() if trial.speedup else ():
            speeds = best.setdefault(name, {})
            speeds[_label(value)] = max(speeds.get(_label(value), 0), trial.speedup or 0)
    return sorted(best, key=lambda name: -statistics.pstdev(best[name].values()) * len(best[name]))


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable(text))}</text>'


def _colour(speedup: float, most: float) -> str:
    far, share = (_FASTER, (speedup - 1) / (most - 1)) if speedup > 1 else (_SLOWER, min(2 * (1 - speedup), 1))
    return "#" + "".join(f"{round(a + share * (b - a)):02x}" for a, b in zip(_EVEN, far, strict=True))


def heat_map(title: str, trials: Sequence[Trial]) -> str:
    """Each cell shows the best speedup among the trials with that pair of values, or else why they failed."""
    across, down, *_ = [*_telling_parameters(trials), "", ""]
    placed = [trial for trial in trials if across in trial.parameters]
    columns, rows = (
        list(dict.fromkeys(map(_label, sorted((t.parameters.get(name, _ABSENT) for t in placed), key=_order))))
        for name in (across, down)
    )
    cells = {
        tuple(_label(trial.parameters.get(name, _ABSENT)) for name in (across, down)): trial
        for trial in sorted(placed, key=lambda trial: trial.speedup or 0)
    }
    most = max([1.1, *(trial.speedup or 0 for trial in placed)])
    parts = [
        _text(10, 22, f"{title}: best speedup over the automatic schedule (blue is faster)", "start"),
        _text(_LEFT, _TOP - 30, across or "nothing was timed", "start"),
        _text(_LEFT - 8, _TOP - 8, down[-16:], "end"),
        *(_text(_LEFT + (i + 0.5) * _WIDTH, _TOP - 8, label) for i, label in enumerate(columns)),
        *(_text(_LEFT - 8, _TOP + i * _HEIGHT + 19, label, "end") for i, label in enumerate(rows)),
    ]
    for (column, row), trial in cells.items():
        x, y = _LEFT + columns.index(column) * _WIDTH, _TOP + rows.index(row) * _HEIGHT
        fill, shown = (
            (_colour(trial.speedup, most), f"{trial.speedup:.2f}×") if trial.speedup else ("#ccc", trial.status)
        )
        tip = "\n".join([*(f"{name} = {_label(value)}" for name, value in trial.parameters.items()), trial.detail])
        parts.append(
            f"<g><title>{escape(printable(tip.strip()))}</title>"
            f'<rect x="{x}" y="{y}" width="{_WIDTH - 2}" height="{_HEIGHT - 2}" fill="{fill}"/>'
            f"{_text(x + _WIDTH / 2, y + 19, shown)}</g>"
        )
    width, height = max(_LEFT + len(columns) * _WIDTH + 10, 440 + 7 * len(title)), _TOP + len(rows) * _HEIGHT + 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
