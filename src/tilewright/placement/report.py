"""A plan in words, with a memory bar for each device."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.errors import printable
from tilewright.hardware.quantities import format_bytes
from tilewright.placement.search import Layout

if TYPE_CHECKING:
    from tilewright.placement.plans import DevicePlan, Plan

_BAR_WIDTH = 32
_MAX_ROWS = 16
_PARTS = (
    ("#", "weights", "weight_bytes"),
    ("=", "KV cache", "kv_bytes"),
    ("g", "gradients", "gradient_bytes"),
    ("o", "optimiser", "optimizer_bytes"),
    ("+", "activations", "activation_bytes"),
    ("~", "reserve", "reserve_bytes"),
)


def _bar(device: DevicePlan) -> str:
    scale, filled, bar = max(device.capacity_bytes, device.used_bytes, 1), 0, ""
    for mark, _, attribute in _PARTS:
        filled += getattr(device, attribute)
        bar = bar.ljust(round(_BAR_WIDTH * filled / scale), mark)
    return f"[{bar.ljust(_BAR_WIDTH, '.')}]"


def _device_rows(plan: Plan) -> list[str]:
    alike: dict[DevicePlan, list[DevicePlan]] = {}
    for device in plan.devices:
        key = device if len(plan.devices) <= _MAX_ROWS else replace(device, name="", replica=0, rank=0)
        alike.setdefault(key, []).append(device)
    rows = []
    for device, *others in alike.values():
        over = device.used_bytes - device.capacity_bytes
        rows.append(
            (
                device.name + (f" and {len(others)} more" if others else ""),
                device.model[:32],
                "layers {}-{}".format(*device.layers),
                _bar(device),
                f"{format_bytes(device.used_bytes)} of {format_bytes(device.capacity_bytes)}",
                f"{format_bytes(over)} over" if over > 0 else "",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True) if w).rstrip() for row in rows]
    fullest = max(plan.devices, key=lambda device: device.used_bytes / max(1, device.capacity_bytes))
    sizes = [(mark, label, getattr(fullest, attribute)) for mark, label, attribute in _PARTS]
    legend = ", ".join(f"{mark} {label} {format_bytes(size)}" for mark, label, size in sizes if size or mark == "~")
    idle = ", ".join(plan.idle_devices[:8]) + (", ..." if len(plan.idle_devices) > 8 else "")
    return [*lines, f"  On {fullest.name}: {legend}", *([f"  Idle: {idle}"] if idle else [])]


def rate(tokens: float) -> str:
    """Three digits, which is more than an estimate deserves."""
    return f"{float(f'{tokens:.3g}'):,.10g}"


def _speeds(plan: Plan) -> list[str]:
    speeds = plan.estimates
    rows = (
        ("prefill", speeds.prefill_tokens_per_second, ""),
        ("decode", speeds.decode_tokens_per_second, f" for each sequence at batch {plan.batch:,}"),
        ("peak", speeds.peak_tokens_per_second, f" over {plan.max_sequences:,} sequences"),
        ("training", speeds.training_tokens_per_second, ""),
    )
    return [
        "Estimated speed (a roofline model, not a measurement):",
        *(f"  {label:9}{rate(tokens)} tokens/s{remark}" for label, tokens, remark in rows if tokens),
        f"Room for {plan.max_sequences:,} sequences of {plan.context:,} tokens at once. "
        f"The longest context at batch {plan.batch:,} is {plan.max_context:,}.",
    ]


def _remedies(plan: Plan) -> list[str]:
    fix = plan.remedies
    assert fix is not None
    options = [
        fix.context and f"a context of at most {fix.context:,} tokens",
        fix.batch and f"a batch of at most {fix.batch:,}",
        fix.dtype and f"weights in {fix.dtype}",
        fix.kv_dtype and f"a KV cache in {fix.kv_dtype}",
        fix.device_count and f"{fix.device_count:,} x {fix.device}",
        fix.on_cpu and "the CPU and its memory (--hardware cpu)",
    ]
    if not any(options):
        return ["No change of context, batch, dtype or device count is enough alone. Try --recommend."]
    return ["It would fit with any one of:", *(f"  {option}" for option in options if option)]


def describe(plan: Plan) -> str:
    active = f" ({plan.active_parameters:,} active)" if plan.active_parameters != plan.parameters else ""
    cache = f"; KV cache {format_bytes(plan.kv_bytes_per_token)} a token in {plan.kv_dtype}" if plan.kv_bytes else ""
    layout = Layout(plan.tensor_parallel, plan.pipeline_parallel, plan.data_parallel, plan.expert_parallel)
    lines = [
        f"{plan.model}: {plan.parameters:,} parameters{active}, {plan.layers} layers ({plan.architecture})",
        f"Weights {format_bytes(plan.weight_bytes)} in {plan.dtype}{cache}",
        f"Context {plan.context:,}, batch {plan.batch:,}, "
        + (f"{plan.train} training" if plan.train else f"for {plan.objective}"),
        "",
        f"Fits: {layout}"
        if plan.fits
        else f"Does not fit: {format_bytes(plan.missing_bytes)} short. Nearest: {layout}",
        *_device_rows(plan),
        "",
        *(_speeds(plan) if plan.fits else _remedies(plan)),
    ]
    if plan.runners_up:
        width = max(len(each.layout) for each in plan.runners_up)
        lines += ["", "Runners-up:", *(f"  {each.layout:{width}}  {each.reason}" for each in plan.runners_up)]
    if plan.notes:
        lines += ["", *(f"Note: {note}" for note in plan.notes)]
    return "\n".join(printable(line.replace("\n", " ")) for line in lines)
