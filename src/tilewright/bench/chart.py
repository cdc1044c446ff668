"""A report as an SVG chart: for each case, a bar from 1× to its ratio, on a logarithmic axis."""

from __future__ import annotations

import math
from collections.abc import Mapping
from html import escape
from typing import Any

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 900, 290, 690, 64, 19
_WIN, _LOSS, _INK, _GRID = "#1b7f79", "#c8553d", "#222", "#ddd"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def machine(report: Mapping[str, Any]) -> str:
    return str(report.get("gpu") or f"{report['cpu']}, {report['threads']} threads")


def chart(report: Mapping[str, Any]) -> str:
    ratios = [case["ratio"] for group in report["groups"].values() for case in group["cases"] if case["ratio"]]
    low, high = math.floor(math.log2(min([0.5, *ratios]))), math.ceil(math.log2(max([2, *ratios])))

    def at(ratio: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(ratio) - low) / (high - low)

    marks, y = [], _TOP
    for name, group in report["groups"].items():
        mean, y = group["geometric_mean"], y + _ROW + 6
        marks.append(_text(12, y, name + (f": geometric mean {mean:.2f}×" if mean else ""), 'font-weight="bold"'))
        for case in group["cases"]:
            y += _ROW
            marks.append(_text(24, y, case["name"]))
            if not (ratio := case["ratio"]):
                marks.append(_text(_RIGHT + 12, y, "no peer" if case["correct"] else "wrong result"))
                continue
            start, end = sorted((at(1), at(ratio)))
            least, most = (at(ratio * (1 + case["spread"]) ** side) for side in (-1, 1))
            colour = _WIN if ratio >= 1 else _LOSS
            marks += [
                f'<rect x="{start:.1f}" y="{y - 11}" width="{max(end - start, 1):.1f}" height="13" fill="{colour}"/>',
                f'<path d="M{least:.1f} {y - 4.5}H{most:.1f}" stroke="{_INK}"/>',
                _text(_RIGHT + 12, y, f"{ratio:.2f}× {case['fastest_peer']}"),
            ]
    axis = []
    for tick in (2.0**power for power in range(low, high + 1)):
        axis.append(f'<path d="M{at(tick):.1f} {_TOP}V{y + 8}" stroke="{_INK if tick == 1 else _GRID}"/>')
        axis.append(_text(at(tick), _TOP - 6, f"{tick:g}×", 'text-anchor="middle"'))
    title = f"Speed relative to the fastest peer on each case ({machine(report)})"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 20}" width="{_WIDTH}" '
            f'font-family="sans-serif" font-size="12" fill="{_INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            _text(12, 26, title, 'font-size="16" font-weight="bold"'),
            *axis,
            *marks,
            "</svg>\n",
        ]
    )
