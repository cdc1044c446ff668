"""Find the bank conflict in a GEMM's shared-memory tile, fix it, and check that the data still arrives."""

from pathlib import Path

import numpy as np

from tilewright import layout

HERE = Path(__file__).parent
writer = layout.parse_encoding((HERE / "tile_writer.hpp").read_bytes())
reader = layout.parse_encoding((HERE / "ldmatrix_reader.hpp").read_bytes())

shared = layout.make_naive_tensor_descriptor([64, 64])
report = layout.analyze_bank_conflicts(shared, writer=writer, reader=reader, dtype="f16", architecture="nvidia")
print(report)

# Copy a tile through the fixed layout, as the threads would.
tile = np.random.default_rng(0).standard_normal((64, 64)).astype("float16")
memory = np.zeros(report.fix.descriptor.element_space_size, "float16")
source, staged = layout.make_naive_tensor_view(tile), layout.make_tensor_view(memory, report.fix.descriptor)
registers = layout.make_tile_window(source, [64, 64], [0, 0], writer).load_all()
layout.make_tile_window(staged, [64, 64], [0, 0], writer).store_all(registers)

layout.set_global_thread_position(0, 19)
rows = layout.make_tile_window(staged, [16, 16], [32, 16], reader)
np.testing.assert_array_equal(rows.load(), tile[32 + 3, 16 + 8 : 16 + 16])
print("Lane 19 reads what the writer stored.")
