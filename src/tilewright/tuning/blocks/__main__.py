"""`python -m tilewright.tuning.blocks LENGTH` prints the candidates that the smart mode would try."""

from __future__ import annotations

import argparse

from tilewright.errors import TilewrightError
from tilewright.tuning.blocks.candidates import SCORE_BYTES, full_axis_candidates, padding_of, smart_grid

MIB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser("python -m tilewright.tuning.blocks", description="Print candidate block sizes.")
    parser.add_argument("length", type=int, help="the sequence length that one device tiles")
    memory = parser.add_mutually_exclusive_group()
    memory.add_argument("--vmem-mib", type=int, default=64, help="on-chip memory (default: 64)")
    memory.add_argument("--tpu", help="take the chip's figures from the catalogue, such as v5e")
    options = parser.parse_args()
    length = options.length
    try:
        pairs = smart_grid(length, length, vmem_bytes=None if options.tpu else options.vmem_mib * MIB, tpu=options.tpu)
    except TilewrightError as error:
        parser.error(str(error))
    print("    bq  tiles  padding     bkv  tiles  padding  scores MiB")
    for bq, bkv in pairs:
        covers = (padding_of(length, block) for block in (bq, bkv))
        sides = "  ".join(f"{each.block:6} {each.n_blocks:6} {each.pad_pct:7.1f}%" for each in covers)
        print(f"{sides} {bq * bkv * SCORE_BYTES / MIB:11.1f}")
    print(f"{len(pairs)} candidates; the full grid has {len(full_axis_candidates(length)) ** 2}")


if __name__ == "__main__":
    main()
