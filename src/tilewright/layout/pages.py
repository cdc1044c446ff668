"""Layouts as HTML: one self-contained page, and the fragments that notebooks show."""

from __future__ import annotations

import json
from importlib import resources
from string import Template
from typing import Any

from tilewright.layout.adaptors import TensorAdaptor, TensorDescriptor
from tilewright.layout.distribution import Distributed
from tilewright.layout.indices import is_symbolic
from tilewright.layout.memory import Architecture
from tilewright.layout.notations import to_cpp, to_cute
from tilewright.layout.ownership import Ownership, explain
from tilewright.layout.pictures import Picture, text, to_svg

_NOTEBOOK_CELLS = 256 * 256
_TABLE_SIDE = 16


def to_html(
    distribution: Distributed,
    *,
    title: str = "Tile distribution",
    thread: int | None = None,
    descriptor: TensorDescriptor | None = None,
    dtype: Any = "float32",
    architecture: str | Architecture | None = None,
) -> str:
    """`to_svg` as a page on which pointing at a cell names its warp, lane, register and bank, and marks its thread."""
    picture = Picture(distribution, descriptor, dtype, architecture)
    own = picture.ownership
    data = {
        "lengths": own.lengths,
        "rows": own.rows,
        "columns": own.columns,
        "cell": picture.cell,
        "lanes": own.lanes,
        "lastP": own.last_p,
        "threadDigits": own.thread_digits,
        "registerDigits": own.register_digits,
        "replicas": own.distribution.replicas,
        "replicaOffsets": own.replica_offsets(),
        "banks": picture.banks.tolist(),
    }
    return Template(resources.files("tilewright.layout").joinpath("page.html").read_text("utf-8")).substitute(
        title=text(title),
        picture=picture.svg(title, thread),
        bank_note=picture.bank_note,
        explanation=text(explain(distribution, warp_size=own.lanes if own.lanes in (32, 64) else None)),
        cpp=text(to_cpp(distribution)),
        cute=to_cute(distribution),
        data=json.dumps(data, separators=(",", ":")),
    )


def notebook_html(distribution: Distributed) -> str:
    """The picture and the explanation, without scripts. A large tile gets only the explanation."""
    picture = to_svg(distribution) if Ownership(distribution).cells <= _NOTEBOOK_CELLS else ""
    return f'<div style="overflow:auto;max-height:720px">{picture}</div><pre>{text(explain(distribution))}</pre>'


def adaptor_html(adaptor: TensorAdaptor) -> str:
    """The stages and, for a top of one or two constant lengths, the bottom indices of its first corner."""
    lengths = adaptor.top_lengths
    lines = [f"top {list(lengths)}, bottom {list(adaptor.bottom_lengths)}"]
    lines += [f"  {list(up)} -> {list(low)}  {transform!r:.200}" for transform, low, up in reversed(adaptor.stages)]
    listing = "<pre>" + text("\n".join(lines)) + "</pre>"
    if len(lengths) not in (1, 2) or any(
        map(is_symbolic, adaptor.calculate_hidden_index([0] * len(lengths)) + list(lengths))
    ):
        return listing
    rows, columns = (range(min(n, _TABLE_SIDE)) for n in (1, *lengths)[-2:])

    def cell(*index: int) -> str:
        top = index[-len(lengths) :]
        valid = adaptor.is_valid(top)
        bottom = ",".join(map(str, adaptor.calculate_bottom_index(top)))
        return f"<td>{bottom if is_symbolic(valid) or valid else 'pad'}</td>"

    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(f"<tr><th>{row}</th>{''.join(cell(row, column) for column in columns)}</tr>" for row in rows)
    return f"{listing}<table><tr><th></th>{head}</tr>{body}</table>"
