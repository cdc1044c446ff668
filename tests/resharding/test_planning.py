import heapq
import itertools
import json
import math
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from resharding.support import random_case

from tilewright.layout import TileDistributionEncoding
from tilewright.resharding import ReshardError, ReshardPlan, Tiling, plan_reshard

XY = {"x": 4, "y": 2}


def plan(shape, mesh, source, target, **options):
    return plan_reshard(shape, "float32", Tiling(mesh, source), Tiling(mesh, target), **options)


def kinds(found):
    return [step.kind for step in found.steps]


def shards(values, tiling):
    """Each device's tile, straight from the meaning of a partition spec."""
    sizes, found = dict(tiling.mesh), {}
    for device, position in zip(tiling.devices, np.ndindex(*sizes.values()), strict=True):
        tile, at = values, dict(zip(sizes, position, strict=True))
        for axis, cut in enumerate(tiling.spec):
            for name in cut:
                tile = np.split(tile, sizes[name], axis)[at[name]]
        found[device] = tile
    return found


def cut(tile, parts):
    pieces = [tile]
    for axis, count in enumerate(parts):
        pieces = [smaller for piece in pieces for smaller in np.split(piece, count, axis)]
    return pieces


def joined(pieces, parts):
    for axis, count in reversed(list(enumerate(parts))):
        pieces = [np.concatenate(pieces[start : start + count], axis) for start in range(0, len(pieces), count)]
    return pieces[0]


def simulate(step, tiles):
    """The tiles after a step, and the elements that changed device."""
    common = np.gcd(step.before, step.after)
    splits, joins = step.after // common, step.before // common
    if step.kind == "slice":
        return [cut(tile, splits)[kept] for tile, kept in zip(tiles, step.kept, strict=True)], 0
    if step.kind == "permute":
        return [tiles[s] for s in step.senders], sum(tiles[s].size for d, s in enumerate(step.senders) if s != d)
    inbox, moved = [{} for _ in tiles], 0
    if step.kind == "send":
        for messages in step.rounds:
            assert len({m.sender for m in messages}) == len({m.receiver for m in messages}) == len(messages)
            sent = [inbox[m.sender][m.read] if m.relayed else cut(tiles[m.sender], splits)[m.read] for m in messages]
            for message, piece in zip(messages, sent, strict=True):
                inbox[message.receiver][message.write] = piece
                moved += piece.size * (message.sender != message.receiver)
    else:
        for group in step.groups:
            for place, sender in enumerate(group):
                pieces = cut(tiles[sender], splits)
                for receiver in group:
                    inbox[receiver][place] = pieces[step.kept[receiver] if step.kind == "all-to-all" else 0]
                    moved += pieces[0].size * (sender != receiver)
    return [joined([box[n] for n in range(len(box))], joins) if box else None for box in inbox], moved


def check(found):
    values = np.arange(math.prod(found.shape)).reshape(found.shape)
    held, wanted = shards(values, found.source), shards(values, found.target)
    largest = max(tile.size for tile in (*held.values(), *wanted.values()))
    tiles, total = [held.get(device) for device in found.devices], 0
    for step in found.steps:
        tiles, moved = simulate(step, tiles)
        total += moved
        assert max(tile.size for tile in tiles if tile is not None) <= largest
    for device, tile in zip(found.devices, tiles, strict=True):
        assert device not in wanted or np.array_equal(tile, wanted[device])
    assert (found.bytes_moved, found.peak_bytes_per_device) == (4 * total, 4 * largest)
    least = sum(np.isin(tile, held.get(device, []), invert=True).sum() for device, tile in wanted.items())
    if (found.source.mesh, found.source.devices) != (found.target.mesh, found.target.devices):
        assert total == least
    assert least or not total


@pytest.mark.parametrize("count", [1, 6, 8, 12, 30, 36])
def test_random_plans_deliver_every_tile_within_the_bound_at_the_stated_cost(count):
    rng = random.Random(count)
    for _ in range(60):
        shape, source, target = random_case(rng, count)
        check(plan_reshard(shape, "float32", source, target))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (["y", None, "x"], [None, ("x", "y")], ["all-to-all"]),
        (["x"], [None, "y"], ["slice", "gather"]),
        ([("x", "y")], [None, ("x", "y")], ["all-to-all"]),
        ([("x", "y")], [("y", "x")], ["permute"]),
        (["x"], [None, ("x", "y")], ["slice", "all-to-all"]),
        ([None, ("x", "y")], ["x"], ["all-to-all", "gather"]),
        ([], ["x", "y"], ["slice"]),
        (["x", "y"], [], ["gather"]),
        (["x"], ["x", None], []),
    ],
)
def test_known_plans(source, target, expected):
    found = plan((16, 16, 16), XY, source, target)
    assert kinds(found) == expected
    check(found)


@pytest.mark.parametrize("mesh", [{"a": 2, "b": 2, "c": 2}, {"a": 2, "b": 2, "c": 3}])
def test_no_sequence_of_collectives_over_named_axes_moves_less(mesh):
    """Against a shortest path over every spec of a matrix, with steps in any order."""
    values = np.arange(144 * 4).reshape(24, 24)
    orders = [order for count in range(4) for order in itertools.permutations(mesh, count)]
    specs = [(order[:split], order[split:]) for order in orders for split in range(len(order) + 1)]
    held = {spec: [set(tile.flat) for tile in shards(values, Tiling(mesh, spec)).values()] for spec in specs}

    def cost(a, b):
        changed = [(x, y) for x, y in zip(a, b, strict=True) if x != y]
        lost = [x[len(y) :] for x, y in changed if x[: len(y)] == y]
        gained = [y[len(x) :] for x, y in changed if y[: len(x)] == x]
        one_collective = len(lost + gained) == len(changed) and (not lost or not gained or lost == gained)
        if one_collective or Tiling(mesh, a).grid((24, 24)) == Tiling(mesh, b).grid((24, 24)):
            return 4 * sum(len(new - old) for old, new in zip(held[a], held[b], strict=True))
        return math.inf

    costs = {(a, b): cost(a, b) for a in specs for b in specs}
    for source, target in random.Random(0).sample(sorted(costs), 400):
        found = plan((24, 24), mesh, source, target)
        allowed = {spec for spec in specs if 4 * len(held[spec][0]) <= found.peak_bytes_per_device}
        queue = [(0, source)]
        while queue[0][1] != target:
            spent, spec = heapq.heappop(queue)
            if spec in allowed:
                allowed.remove(spec)
                for other in allowed:
                    heapq.heappush(queue, (spent + costs[spec, other], other))
        assert found.bytes_moved <= queue[0][0], f"{queue[0][0]} would do for {found}"


def test_a_change_of_every_dimension_keeps_tiles_at_512_elements():
    assert plan((16, 16, 16), XY, ["y", None, "x"], [None, ("x", "y")]).peak_bytes_per_device == 512 * 4


def test_swapping_axes_makes_two_devices_swap_four_elements():
    found = plan((4, 4), {"x": 2, "y": 2}, ["x", "y"], ["y", "x"])
    assert (found.steps[0].senders, found.bytes_moved) == ((0, 2, 1, 3), 2 * 4 * 4)


@pytest.mark.parametrize(
    ("source", "target"), [([("X", "Y")], [("Y", "X")]), (["Y", "X"], ["X", "Y"]), ([("X", "Y")], ["Z"])]
)
def test_cases_that_need_only_a_permutation(source, target):
    assert kinds(plan((16, 16), {"X": 4, "Y": 4, "Z": 16}, source, target)) == ["permute"]


def test_coprime_axes_swap_without_gathering():
    found = plan((6, 6), {"x": 2, "y": 3}, ["x", "y"], ["y", "x"])
    assert "gather" not in kinds(found)
    check(found)


def test_sending_is_spread_over_replicas():
    found = plan_reshard((8, 8), "float32", Tiling({"r": 4}), Tiling({"x": 8}, ["x"], range(4, 12)))
    rounds = found.steps[0].rounds
    assert Counter(message.sender for messages in rounds for message in messages) == {0: 2, 1: 2, 2: 2, 3: 2}
    assert len(rounds) == 2


def test_a_broadcast_is_a_tree():
    found = plan_reshard((8,), "float32", Tiling({}), Tiling({"r": 63}, [], range(1, 64)))
    assert len(found.steps[0].rounds) == 6
    check(found)


def test_thousands_of_devices():
    mesh, shape = {"x": 16, "y": 16, "z": 16}, (4096, 4096, 4096)
    found = plan(shape, mesh, ["x", "y", "z"], [("z", "y"), None, "x"])
    assert found.peak_bytes_per_device == 4 * 4096**2
    assert found.bytes_moved <= 2 * 4 * 4096**3
    far = plan_reshard(shape, "bfloat16", found.source, Tiling({"d": 4096}, [None, "d"], range(4096, 8192)))
    assert far.bytes_moved == 2 * 4096**3


def test_a_tiling_is_a_tile_distribution():
    source, target, shape = Tiling(XY, ["y", None, "x"]), Tiling(XY, [None, "x"]), (4, 8, 4)
    table = source.distribution(shape).element_table
    for device, tile in shards(np.arange(128).reshape(shape), source).items():
        assert table[device].tolist() == tile.ravel().tolist()
    found = plan_reshard(shape, "float32", source.distribution(shape), target.distribution(shape).encoding)
    assert (found.source.tiles, found.target.tiles) == (source.tiles, target.tiles)
    check(found)


def test_saved_plans():
    text = Path(__file__).with_name("plan_v1.json").read_text()
    found = plan((4, 4), {"x": 2, "y": 2}, ["x", "y"], ["y", "x"], donate=True)
    assert json.loads(found.to_json()) == json.loads(text)
    assert ReshardPlan.from_json(text) == found
    assert json.loads(plan((4,), XY, [], []).to_json())["reshardRequest"]["donateInput"] is False
    with pytest.raises(ReshardError, match="version 2"):
        ReshardPlan.from_json(text.replace('"version": 1', '"version": 2'))
    for damaged in (text[:80], "[]", "{}", text.replace("inSharding", "in")):
        with pytest.raises(ReshardError, match="not a saved resharding plan"):
            ReshardPlan.from_json(damaged)


def test_printing():
    assert str(plan((256, 256), XY, ["x"], [None, "y"])).splitlines() == [
        "float32[256, 256]",
        "  from P(x) on x=4, y=2, devices 0..7, tile 64×256",
        "  to   P(None, y) on x=4, y=2, devices 0..7",
        "  1. slice: keep 1/2 along dimension 1; tile 64×128, moves 0 B",
        "  2. gather: groups of 4 join dimension 0; tile 256×128, moves 768 KiB",
        "  moves 768 KiB in all; largest tile 128 KiB",
    ]
    assert "\x1b" not in str(plan((2,), {"\x1b[2J": 2}, [], []))


CYCLIC = TileDistributionEncoding([], [[2, 4]], [[1]], [[1]], [1], [0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plan((6,), XY, ["x"], []), r"dimension 0 of shape \(6,\) does not divide into 4"),
        (lambda: plan((8,), XY, [None, "x"], []), "cuts dimension 1"),
        (lambda: plan((-8,), XY, [], []), "non-negative"),
        (lambda: plan(8, XY, [], []), "shape"),
        (lambda: Tiling(XY, ["z"]), "names axis 'z'"),
        (lambda: Tiling(XY, ["x", "x"]), "'x' twice"),
        (lambda: Tiling({"x": 0}), "positive"),
        (lambda: Tiling({"x": 1 << 40}), "at most"),
        (lambda: Tiling([4, 2]), "mapping"),
        (lambda: Tiling({"x": 2}, [], [1, 1]), "2 distinct devices"),
        (lambda: plan_reshard((8,), "float7", Tiling({}), Tiling({})), "dtype"),
        (lambda: plan_reshard((8,), "int8", "x", Tiling({})), "got str"),
        (lambda: plan_reshard((8,), "int8", CYCLIC, Tiling({})), "cyclically"),
        (lambda: plan_reshard((4,), "int8", CYCLIC, Tiling({})), r"covers shape \(8,\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ReshardError, match=message):
        make()


def test_without_jax_planning_works_and_moving_names_the_extra():
    script = """
import sys
sys.modules["jax"] = None
import tilewright as tw
from tilewright.resharding import *
print(plan_reshard((8,), "bfloat16", Tiling({"x": 2}, ["x"]), Tiling({"x": 2})).bytes_moved)
for use in (lambda: tw.reshard(1, None), lambda: Transfer(1, None), lambda: __import__("tilewright.integrations.jax")):
    try:
        use()
    except tw.TilewrightError as error:
        print(isinstance(error, ImportError) and "tilewright[jax]" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["16", "True", "True", "True"]
