"""Taking reductions apart."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.ir.cursor import blocks
from tilewright.schedule import (
    blocking,
    borders,
    factoring,
    partials,
    reductions,
)
from tilewright.schedule.state import BlockRef, State, primitive, whole_number
from tilewright.schedule.trace import BlockHandle, LoopHandle


class Reductions(State):
    @primitive
    def decompose_reduction(self, block: BlockRef, loop: LoopHandle) -> BlockHandle:
        """Move a reduction's init before a loop, as the block `<name>_init`, which it gives."""
        cursor = self._block(block)
        func, init, update = reductions.decompose(cursor, self._loop(loop), self._name)
        self._version = replace(self._version, renamed={**self._version.renamed, cursor.stmt.name: update})
        for alias in [alias for alias, name in self._version.aliases.items() if name == cursor.stmt.name]:
            self._alias({f"{alias}_init": init, f"{alias}_update": update})
        return self._new_block(func, init)

    @primitive
    def compose_reduction(self, init_block: BlockRef, update_block: BlockRef) -> None:
        """The inverse of `decompose_reduction`: a block that starts a reduction becomes its init."""
        self._edit(reductions.compose(self._block(init_block), self._block(update_block)))

    @primitive
    def isolate_reduction(self, block: BlockRef) -> BlockHandle:
        """Reduce into a new buffer from the identity. Returns the block that combines that with the starting value."""
        return self._new_block(*reductions.isolate(self._block(block), self._name))

    @primitive
    def chunk_reduction(self, loop: LoopHandle, factor: int, even: bool = False) -> list[Any]:
        """Sum a reduction loop in chunks, each from the identity, and carry the total from one to the next.

        The init before the loop and the consumers after it move into the loop over the chunks, which `reorder` can
        then take outwards. Returns that loop, the loop over one chunk, and the blocks that add and keep the carry.
        With `even`, each call shortens the chunks until they are about equal.
        """
        cursor, most = self._loop(loop), whole_number(factor, "factor")
        func, made, names = blocking.chunk_reduction(cursor, most, self._name, even=bool(even))
        return [*self._new_loops(func, made), *map(BlockHandle, names)]

    @primitive
    def privatize(self, loop: LoopHandle, parts: int, interleaved: bool = False) -> list[LoopHandle]:
        """Cut a loop into independent parts, each with a copy of its sums, histograms and running best values.

        A part takes consecutive iterations, or every `parts`-th if `interleaved`. Gives the loop over the parts and the
        loop within one. Equal values are chosen between as the loop would.
        """
        count = whole_number(parts, "parts")
        return self._new_loops(*partials.privatize(self._loop(loop), count, self._name, interleaved=bool(interleaved)))

    @primitive
    def cache_accumulator(self, loop: LoopHandle, block: BlockRef, write_buffer_index: int | str = 0) -> None:
        """Keep in a local variable the one element of a buffer that the block updates throughout a loop."""
        buffer = self._numbered(self._block(block), "write", write_buffer_index)
        self._edit(partials.cache_accumulator(self._loop(loop), buffer, self._name))

    @primitive
    def absorb_guard(self, block: BlockRef) -> list[BlockHandle]:
        """Turn `if inside: total += a * b` into a product with `a` padded by zeros.

        A call in which `b` holds an infinity or NaN runs a copy of the nest as it was. Gives that copy's blocks.
        """
        return self._new_blocks(*borders.absorb_guard(self._block(block), self._name))

    @primitive
    def hoist_contraction(self, block: BlockRef) -> BlockHandle:
        """Do a reduction ahead of its nest, over the whole rectangle around its points. Gives the block that does."""
        return self._new_block(*borders.hoist_contraction(self._block(block), self._name))

    @primitive
    def rfactor(self, loop: LoopHandle, factor_axis: int) -> BlockHandle:
        """Give each iteration of a reduction loop a partial result. Gives the block that makes those.

        The reduction may be an argmax, whose ties and NaN come out as they would from the loop.
        """
        cursor = self._loop(loop)
        func, name = factoring.rfactor(cursor, whole_number(factor_axis, "factor_axis"), self._name)
        self._alias({f"{blocks(cursor)[0].stmt.name}_rf": name})
        return self._new_block(func, name)
