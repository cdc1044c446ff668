import gc
import random

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from resharding.support import assert_holds, named, on, random_case

from tilewright.resharding import ReshardError, Transfer, routes

VALUES = np.linspace(-3, 3, 64, dtype=np.float32).reshape(8, 8)


def trainer():
    return on({"data": 4}, "data")


def sampler():
    return on({"model": 2}, None, "model", devices=[4, 5])


def weights(count, offset=0):
    return [jax.device_put(VALUES + offset + number, trainer()) for number in range(count)]


def test_repeated_moves_compile_nothing_and_keep_nothing():
    transfer = Transfer(weights(300), sampler(), max_bytes_in_flight=100 * VALUES.nbytes, donate=True)
    assert transfer.batch_bytes == (100 * VALUES.nbytes,) * 3
    transfer(weights(300))
    events = []

    def listen(event, duration, **_):
        events.append(event)

    gc.collect()
    before = len(jax.live_arrays())
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for step in range(3):
            for number, array in enumerate(transfer(weights(300, step))):
                assert_holds(array, VALUES + step + number, sampler())
        del array
        gc.collect()
        assert (events, len(jax.live_arrays())) == ([], before)
        jax.jit(lambda x: x + 1)(1)
        assert any("compile" in event for event in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("method", ["auto", "native", "planned"])
def test_casting_touches_only_floats(method):
    ints = np.arange(64, dtype=np.int32).reshape(8, 8)
    keys = jax.device_put(jax.random.split(jax.random.key(0), (8, 8)), trainer())
    tree = {"w": weights(1)[0], "ids": jax.device_put(ints, trainer()), "host": VALUES, "keys": keys}
    moved = Transfer(tree, sampler(), dtype="bfloat16", method=method)(tree)
    for name in ("w", "host"):
        assert_holds(moved[name], VALUES.astype(ml_dtypes.bfloat16), sampler())
    assert_holds(moved["ids"], ints, sampler())
    np.testing.assert_array_equal(jax.random.key_data(moved["keys"]), jax.random.key_data(keys))


@pytest.mark.parametrize(("old", "new"), [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)])
def test_the_narrower_type_is_the_one_sent(old, new):
    array = jax.device_put(VALUES.astype(old), trainer())
    route = routes.planned(array, sampler(), cast=jnp.dtype(new))
    sends = [line for line in route.program.executable.as_text().splitlines() if " collective-permute(" in line]
    assert sends
    assert all("= u16[" in line for line in sends)
    assert_holds(route(array)[0], VALUES.astype(old).astype(new), sampler())


def test_a_batch_arrives_and_is_released_before_the_next_starts(monkeypatch):
    tree, results, seen = weights(5), [], []
    call = routes.Planned.__call__

    def watch(self, value):
        seen.append(sum(array.is_deleted() for array in tree))
        assert all(result.is_ready() for result in results[: seen[-1]])
        results.extend(call(self, value))
        return results[-1:]

    monkeypatch.setattr(routes.Planned, "__call__", watch)
    Transfer(tree, sampler(), max_bytes_in_flight=2 * VALUES.nbytes + 1, donate=True)(tree)
    assert seen == [0, 0, 2, 2, 4]
    assert all(array.is_deleted() for array in tree)


@pytest.mark.parametrize("seed", range(12))
def test_small_leaves_share_their_collectives(seed, monkeypatch):
    shape, source, target = random_case(random.Random(seed), 8)
    values = np.random.default_rng(seed).standard_normal((5, *shape), np.float32)
    tree, lengths, call = [jax.device_put(each, named(source)) for each in values], [], routes.Planned.__call__
    monkeypatch.setattr(routes.Planned, "__call__", lambda self, *xs: lengths.append(len(xs)) or call(self, *xs))
    for array, expected in zip(Transfer(tree, named(target), method="planned")(tree), values, strict=True):
        assert_holds(array, expected, named(target))
    assert lengths == [4, 1]


def test_tied_leaves_survive_donation_across_batches():
    tied, other = weights(2)
    alias = jax.make_array_from_single_device_arrays(tied.shape, trainer(), [s.data for s in tied.addressable_shards])
    tree = [tied, other, tied, alias]
    transfer = Transfer(tree, sampler(), max_bytes_in_flight=1, donate=True)
    assert len(transfer.batch_bytes) == 4
    for array, offset in zip(transfer(tree), (0, 1, 0, 0), strict=True):
        assert_holds(array, VALUES + offset, sampler())


def test_the_result_outlives_a_trainer_that_reuses_its_buffers():
    (array,) = weights(1)
    moved = Transfer(array, trainer())(array)
    jax.jit(lambda x: x * 0, donate_argnums=0)(array).block_until_ready()
    assert_holds(moved, VALUES, trainer())


def test_it_is_prepared_from_shapes_and_refuses_other_trees():
    like = jax.ShapeDtypeStruct((8, 8), np.float32, sharding=trainer())
    transfer = Transfer({"a": like, "b": like}, sampler(), donate=True, max_bytes_in_flight=1)
    good, other = weights(2)
    for rest, message in [
        ({}, r"x\['b'\]: the tree differs"),
        ({"b": other[:4]}, r"x\['b'\]: expected float32\[8, 8\], got float32\[4, 8\]"),
        ({"b": other.astype(int)}, r"x\['b'\]: expected float32"),
        ({"b": jax.device_put(other, sampler())}, r"x\['b'\]: the transfer was prepared for"),
        ({"b": VALUES}, "on the host"),
    ]:
        with pytest.raises(ReshardError, match=message):
            transfer({"a": good, **rest})
    assert_holds(transfer({"a": good, "b": other})["a"], VALUES, sampler())
    with pytest.raises(ReshardError, match="deleted"):
        transfer({"a": good, "b": other})


@pytest.mark.parametrize(
    "options", [{"max_bytes_in_flight": 0}, {"max_bytes_in_flight": "1GB"}, {"dtype": "int8"}, {"dtype": "float64"}]
)
def test_bad_options(options):
    with pytest.raises(ReshardError, match="expected"):
        Transfer(weights(1), sampler(), **options)
