"""An encoding in the notation of CK Tile, of CuTe and of Triton."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tilewright.layout.accesses import lanes_per_warp
from tilewright.layout.distribution import Distributed, make_static_tile_distribution
from tilewright.layout.encoding import Factor, TileDistributionEncoding
from tilewright.layout.indices import LayoutError


def to_cpp(distribution: Distributed) -> str:
    """The `tile_distribution_encoding<...>` type, which `parse_encoding` reads back."""
    encoding = make_static_tile_distribution(distribution).encoding

    def sequence(values: Sequence[int]) -> str:
        return f"sequence<{', '.join(map(str, values))}>"

    def nested(rows: Sequence[Sequence[int]]) -> str:
        return f"tuple<{', '.join(map(sequence, rows))}>"

    arguments = [
        sequence(encoding.rs_lengths),
        *map(nested, (encoding.hs_lengthss, encoding.ps_to_rhss_major, encoding.ps_to_rhss_minor)),
        *map(sequence, (encoding.ys_to_rhs_major, encoding.ys_to_rhs_minor)),
    ]
    return "tile_distribution_encoding<\n    " + ",\n    ".join(arguments) + ">"


def _fastest_first(encoding: TileDistributionEncoding) -> list[list[Factor]]:
    """The factors of the thread number and of the register number, without those of length 1."""
    groups = (list(itertools.chain(*encoding.p_factors)), encoding.y_factors)
    return [[factor for factor in reversed(group) if encoding.length(factor) > 1] for group in groups]


def to_cute(distribution: Distributed) -> str:
    """The thread-value layout as shape:stride. As in CuTe, it gives the column-major position in the tile."""
    encoding = make_static_tile_distribution(distribution).encoding

    def stride(factor: Factor) -> int:
        return encoding.stride(factor) * math.prod(encoding.x_lengths[: max(factor.major - 1, 0)])

    def mode(values: Iterable[int], empty: int) -> str:
        words = list(map(str, values)) or [str(empty)]
        return words[0] if len(words) == 1 else f"({','.join(words)})"

    groups = _fastest_first(encoding)
    shape = ",".join(mode(map(encoding.length, group), 1) for group in groups)
    return f"({shape}):({','.join(mode(map(stride, group), 0) for group in groups)})"


def to_triton(distribution: Distributed, *, warp_size: int | None = None) -> str:
    """The linear layout, as a TritonGPU attribute. Every length must be a power of two."""
    distribution = make_static_tile_distribution(distribution)
    encoding = distribution.encoding

    def bases(factor: Factor) -> list[list[int]]:
        if (length := encoding.length(factor)) & (length - 1):
            raise LayoutError(f"a Triton linear layout needs powers of two, but factor {factor} has length {length}")
        majors = range(1, len(encoding.x_lengths) + 1)
        steps = [encoding.stride(factor) << bit for bit in range(length.bit_length() - 1)]
        return [[step if major == factor.major else 0 for major in majors] for step in steps]

    threads, registers = ([basis for factor in group for basis in bases(factor)] for group in _fastest_first(encoding))
    cut = lanes_per_warp(distribution, warp_size).bit_length() - 1
    return f"#ttg.linear<{{register = {registers}, lane = {threads[:cut]}, warp = {threads[cut:]}, block = []}}>"
