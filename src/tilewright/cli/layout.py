"""`tilewright layout`: explain, draw and check a tile distribution."""

from __future__ import annotations

import dataclasses
import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from tilewright import layout
from tilewright.cli import NEGATIVE_ANSWER
from tilewright.errors import printable
from tilewright.layout import LayoutError
from tilewright.layout.indices import below, brief
from tilewright.layout.memory import element_bytes
from tilewright.layout.ownership import Ownership, count
from tilewright.layout.presets import PRESETS, Preset
from tilewright.layout.tokens import MAX_SOURCE

_JSON_VERSION = 1
_GRID_ROWS = 32
_MAX_ANALYSED = 1 << 20


class Notation(StrEnum):
    cpp = "cpp"
    cute = "cute"
    triton = "triton"


def _numbers(option: str, value: str, length: int | None = None) -> list[int]:
    try:
        numbers = [int(word) for word in value.replace("x", ",").split(",")]
    except ValueError:
        raise LayoutError(f"{option} must be integers with commas between them, got {brief(value)}") from None
    if length is not None and len(numbers) != length:
        raise LayoutError(f"{option} must be {count(length, 'number')}, got {brief(value)}")
    return numbers


def _variables(definitions: list[str]) -> dict[str, int]:
    variables = {}
    for definition in definitions:
        name, _, value = definition.partition("=")
        try:
            variables[name.strip()] = int(value, 0)
        except ValueError:
            raise LayoutError(f"-D must be NAME=INTEGER, got {brief(definition)}") from None
    return variables


def _load(source: str, variables: dict[str, int], index: int | None) -> Preset:
    if source in PRESETS:
        return PRESETS[source]._replace(encoding=layout.get_preset(source, variables))
    if source == "-":
        data = sys.stdin.buffer.read(MAX_SOURCE + 1)
    elif Path(source).exists():
        with Path(source).open("rb") as file:
            data = file.read(MAX_SOURCE + 1)
    else:
        raise LayoutError(f"{brief(source)} is neither a file nor a preset", hint=f"Presets: {', '.join(PRESETS)}.")
    name = "<stdin>" if source == "-" else Path(source).name
    encoding = layout.parse_encoding(data, variables, index=index, name=name)
    return Preset(name, "float32", "amd" if encoding.p_lengths[-1:] == (64,) else "nvidia", encoding)


def _grid(own: Ownership, thread: int | None, room: int) -> list[Text]:
    """The tile in colour: cell by cell if it fits, else block by block as far as there is room."""
    margin, thread_size = len(own.row_label(own.rows - 1)) + 1, len(str(own.distribution.threads - 1))
    size = thread_size + len(str(own.distribution.registers - 1)) + 2
    detailed = own.rows <= _GRID_ROWS and margin + size * own.columns <= room
    height, width = (1, 1) if detailed else own.block()
    size = size if detailed else max(thread_size, len(str(min(own.columns, 32 * width) - 1))) + 1
    rows = range(0, own.rows, height)[:_GRID_ROWS]
    columns = range(0, own.columns, width)[: 1 << max((room - margin) // size, 1).bit_length() - 1]
    columns = range(0, own.columns, width) if margin + size * (own.columns // width) <= room else columns
    key = "Each cell is thread:register." if detailed else f"Each cell is the thread of {height} × {width} elements."
    if (shown := (len(rows) * height, len(columns) * width)) != (own.rows, own.columns):
        key += " Shown: the first {} rows and {} columns.".format(*shown)
    chosen = None if thread is None else own.first_replica(thread)
    key += "" if thread is None else f" * marks thread {thread}."
    lines = [Text(key), Text(" " * margin + "".join(f"{column:>{size - 1}} " for column in columns), "dim")]
    for row in rows:
        lines.append(Text.assemble((f"{own.row_label(row):>{margin - 1}} ", "dim")))
        for cell in (row * own.columns + column for column in columns):
            owner = own.thread(cell)
            label = f"{owner}:{own.register(cell)}" if detailed else str(owner)
            style = "bold #ffffff on #1b2430" if owner == chosen else f"#000000 on {own.colour(owner)}"
            lines[-1].append(f"{label:>{size - 1}}{'*' if owner == chosen else ' '}", style)
    return lines


def _bank_facts(report: layout.BankReport) -> dict[str, Any]:
    def sides(result: Any) -> dict[str, Any]:
        uses = {"write": result.write, "read": result.read}
        return {"conflict_free": result.conflict_free} | {k: use and dataclasses.asdict(use) for k, use in uses.items()}

    if (fix := report.fix) is None:
        return sides(report) | {"fix": None}
    steps = [{"kind": type(step).__name__.lower(), **vars(step)} for step in fix.steps]
    change = {"steps": steps, "replaces": fix.replaces and vars(fix.replaces), "extra_bytes": fix.extra_bytes}
    return sides(report) | {"fix": change | sides(fix)}


def _facts(own: Ownership, warp_size: int) -> dict[str, Any]:
    distribution = own.distribution
    try:
        triton = layout.to_triton(distribution, warp_size=warp_size)
    except LayoutError:
        triton = None
    sizes = ("x_lengths", "p_lengths", "y_lengths", "threads", "registers", "replicas")
    return {
        "version": _JSON_VERSION,
        "encoding": dataclasses.asdict(distribution.encoding),
        **{name: getattr(distribution, name) for name in sizes},
        "cpp": layout.to_cpp(distribution),
        "cute": layout.to_cute(distribution),
        "triton": triton,
    }


def _list_presets(as_json: bool) -> None:
    summaries = {name: preset.summary for name, preset in PRESETS.items()}
    listing = "\n".join(f"{name:<17} {summary}" for name, summary in summaries.items())
    print(json.dumps({"version": _JSON_VERSION, "presets": summaries}) if as_json else listing)


def _save(pictures: list[tuple[Path, str]], sources: list[str | None]) -> None:
    for path, _ in pictures:
        if path.exists() and any(name and Path(name).exists() and path.samefile(name) for name in sources):
            raise LayoutError(f"the picture would overwrite its source, {path}")
    for path, content in pictures:
        path.write_text(content, encoding="utf-8")
        print(printable(f"Wrote {path}"), file=sys.stderr)


def command(
    source: Annotated[
        str | None, typer.Argument(metavar="PRESET|FILE", help="A preset, a C++ file or -. Leave out to list presets.")
    ] = None,
    define: Annotated[list[str] | None, typer.Option("--define", "-D", help="A constant, as NAME=VALUE.")] = None,
    index: Annotated[int | None, typer.Option(help="Which of the file's encodings, from 0.")] = None,
    thread: Annotated[int | None, typer.Option(help="Highlight this thread, counted across warps.")] = None,
    element: Annotated[str | None, typer.Option(help="Say who holds this element, such as 3,5.")] = None,
    to: Annotated[Notation | None, typer.Option(help="Print only the encoding, in this notation.")] = None,
    svg: Annotated[Path | None, typer.Option(help="Write a picture.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write an interactive, self-contained page.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The element type. Default: the preset's, or float32.")] = None,
    arch: Annotated[str | None, typer.Option(help="nvidia or amd. Default: amd for 64 lanes.")] = None,
    shape: Annotated[str | None, typer.Option(help="The tensor's lengths in memory. Default: the tile's.")] = None,
    strides: Annotated[str | None, typer.Option(help="Its strides, in elements. Default: row-major.")] = None,
    swizzle: Annotated[str | None, typer.Option(help="Its swizzle B,M,S, on element offsets.")] = None,
    width: Annotated[str | None, typer.Option(help="Elements in an access, or WRITE,READ. Default: widest.")] = None,
    banks: Annotated[bool, typer.Option("--banks", help="Check reading shared memory; exit 1 on a conflict.")] = False,
    writer: Annotated[str | None, typer.Option(help="The preset or file that writes it. Implies --banks.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Explain, draw and check a tile distribution: who holds which element, and whether it conflicts."""
    if source is None:
        return _list_presets(as_json)
    variables = _variables(define or [])
    # With two layouts, the constants are meant for the one that is not a fixed preset.
    preset = _load(source, {} if writer and source in PRESETS and source != "rmsnorm" else variables, index)
    written = None if writer is None else _load(writer, {} if writer in PRESETS else variables, None).encoding
    dtype, architecture = dtype or preset.dtype, layout.get_architecture(arch or preset.architecture)
    size, own = element_bytes(dtype), Ownership(preset.encoding, architecture.lanes)
    distribution, rank = own.distribution, len(own.lengths)
    if thread is not None:
        below("--thread", thread, distribution.threads)
    lengths = list(own.lengths) if shape is None else _numbers("--shape", shape, rank)
    if shape is None and written is not None and len(written.x_lengths) == rank:
        lengths = list(map(max, own.lengths, written.x_lengths))
    descriptor = layout.make_naive_tensor_descriptor(lengths, _numbers("--strides", strides, rank) if strides else None)
    if swizzle is not None:
        descriptor = layout.Swizzle(*_numbers("--swizzle", swizzle, 3)).apply(descriptor)
    widths: list[int | None] = [None] if width is None else [*_numbers("--width", width, 2 if "," in width else 1)]

    facts = _facts(own, architecture.lanes) | {"element_bytes": size, "architecture": architecture.name}
    notes, report = [], None
    if element is not None:
        owners = distribution.owners(_numbers("--element", element, rank))
        facts["owners"] = [owner._asdict() for owner in owners]
        notes += [f"Element {element}: P = {list(p)}, Y = {list(y)}, register {register}." for p, y, register in owners]
    if banks or written is not None:
        report = layout.analyze_bank_conflicts(
            descriptor,
            writer=written,
            reader=distribution,
            dtype=dtype,
            width=(widths[0], widths[-1]),
            architecture=architecture,
        )
        facts["banks"] = _bank_facts(report)
        notes.append(f"Shared memory ({dtype}, {architecture.name}):\n{report}")
    elif distribution.threads * distribution.registers <= _MAX_ANALYSED:
        facts["vector_width"] = widest = layout.max_vector_width(distribution, descriptor, dtype=dtype)
        traffic = layout.analyze_coalescing(
            distribution, descriptor, dtype=dtype, width=widths[-1], warp_size=architecture.lanes
        )
        facts["coalescing"] = dataclasses.asdict(traffic)
        notes.append(f"Global memory ({dtype}): the widest legal vector is {count(widest, 'element')}.\n{traffic}")
    else:
        notes.append(f"Memory accesses are not analysed for more than {_MAX_ANALYSED:,} elements.")
    if to is Notation.triton:
        facts["triton"] = layout.to_triton(distribution, warp_size=architecture.lanes)

    look: dict[str, Any] = {"thread": thread, "descriptor": descriptor, "dtype": dtype, "architecture": architecture}
    wanted = [(path, draw) for path, draw in ((svg, layout.to_svg), (html, layout.to_html)) if path]
    _save([(path, draw(distribution, title=preset.summary, **look)) for path, draw in wanted], [source, writer])
    if as_json or to:
        print(facts[to] if to and not as_json else json.dumps(facts, indent=2))
    else:
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        console.print(printable(preset.summary), style="bold")
        console.print(layout.explain(distribution, warp_size=architecture.lanes), end="\n\n")
        console.print(Text("\n").join(_grid(own, thread, max(console.width, 40))), end="\n\n")
        console.print(printable("\n".join(notes)))
    if report is not None and not report.conflict_free:
        raise typer.Exit(NEGATIVE_ANSWER)
    return None
