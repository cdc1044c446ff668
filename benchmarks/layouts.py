"""The speed of coordinate moves and of loading a whole tile, on the RMSNorm layout."""

import itertools
import sys

import numpy as np

from tilewright import layout
from tilewright.tuning.timer import interleaved

DISTRIBUTION = layout.make_static_tile_distribution(layout.get_preset("rmsnorm"))


def report(name, figure, target=None, met=True):
    verdict = "no target" if target is None else f"target {target}: {'met' if met else 'MISSED'}"
    print(f"{name:<44} {figure:<50} {verdict}")
    return met


def moves(name, steps, has_target=True):
    adaptor = DISTRIBUTION.ps_ys_to_xs_adaptor
    steps = np.asarray(steps)
    there_and_back = np.concatenate([steps, -steps[::-1]]).tolist()

    def walk(move):
        coordinate = layout.make_tensor_adaptor_coordinate(adaptor, [1, 10, 0, 0, 0, 0])
        return lambda: [move(adaptor, coordinate, step) for step in there_and_back]

    walks = {
        "recomputed": walk(layout.move_tensor_adaptor_coordinate),
        "efficient": walk(layout.move_tensor_adaptor_coordinate_efficient),
    }
    assert walks["recomputed"]() == walks["efficient"]()
    times = interleaved(walks)
    ratio = times["efficient"].speedup_over(times["recomputed"]).median
    each = ", ".join(f"{key} {time.median / len(there_and_back) * 1e6:.2f} µs" for key, time in times.items())
    return report(name, f"{ratio:.1f}× ({each})", "at least 2×" if has_target else None, ratio >= 2 or not has_target)


def load_all(name, view, origin):
    data = np.arange(256 * 256, dtype="float32")
    table = DISTRIBUTION.element_table.copy()
    times = interleaved(
        {
            "gather": lambda: data[table],
            "ours": lambda: layout.make_tile_window(view, [256, 256], origin, DISTRIBUTION).load_all(),
        }
    )
    cost = times["gather"].speedup_over(times["ours"]).median
    figure = (
        f"{cost:.1f}× one gather ({times['ours'].median * 1e6:.0f} µs, gather {times['gather'].median * 1e6:.0f} µs)"
    )
    return report(name, figure, "at most 3×", cost <= 3)


def main():
    sweep = np.diff([(0, 0, *y) for y in itertools.product(range(4), repeat=4)], axis=0)
    rng = np.random.default_rng(0)
    large = rng.standard_normal((1024, 1024), dtype="float32")
    results = [
        moves("move: sweeping a thread's elements", sweep),
        moves("move: along each dimension in turn", np.tile(np.eye(6, dtype=int), (40, 1))),
        moves("move: from lane to lane", [[0, 1, 0, 0, 0, 0]] * 63),
        moves("move: all six dimensions at once", rng.choice([-1, 1], (255, 6)), has_target=False),
        load_all("load_all: 256×256", layout.make_naive_tensor_view(large[:256, :256].copy()), [0, 0]),
        load_all("load_all: inside 1024×1024", layout.make_naive_tensor_view(large), [100, 200]),
        load_all("load_all: over a corner, masked", layout.make_naive_tensor_view(large), [900, 900]),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
