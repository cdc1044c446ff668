"""Host devices, random tilings and child processes for the tests of many devices."""

import math
import os
import socket
import subprocess
import sys

import numpy as np

from tilewright.resharding import Tiling

DEVICES = 12


def host_devices():
    """Twelve CPU devices, whether or not another test has started JAX already."""
    import jax
    import jax.extend.backend

    if jax.config.jax_num_cpu_devices != DEVICES:
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", DEVICES)
    return jax.devices("cpu")


def named(tiling):
    import jax

    devices = np.array(host_devices())[list(tiling.devices)].reshape([size for _, size in tiling.mesh])
    mesh = jax.sharding.Mesh(devices, [name for name, _ in tiling.mesh])
    return jax.NamedSharding(mesh, jax.P(*(cut or None for cut in tiling.spec)))


def on(mesh, *spec, devices=None):
    return named(Tiling(mesh, spec, devices))


def random_mesh(rng, count):
    sizes = []
    while count > 1:
        sizes.append(rng.choice([d for d in range(2, count + 1) if count % d == 0 and (d <= 4 or d == count)]))
        count //= sizes[-1]
    return {f"a{axis}": size for axis, size in enumerate(sizes or [1])}


def random_tiling(rng, mesh, rank, devices=None):
    spec = [[] for _ in range(rank + 1)]
    for name in rng.sample(list(mesh), len(mesh)):
        rng.choice(spec).append(name)
    return Tiling(mesh, spec[:rank], devices)


def random_case(rng, count):
    """A shape and two tilings: on one mesh, on two meshes of the same devices, or on different sets."""
    rank, mesh, kind = rng.randint(1, 3), random_mesh(rng, count), rng.random()
    if kind < 0.5:
        pair = [random_tiling(rng, mesh, rank) for _ in range(2)]
    else:
        sizes = (count, count) if kind < 0.75 else (rng.randint(1, count), rng.randint(1, count))
        pair = [random_tiling(rng, random_mesh(rng, n), rank, rng.sample(range(count), n)) for n in sizes]
    grids = [tiling.grid((0,) * rank) for tiling in pair]
    return tuple(math.lcm(a, b) * rng.choice([1, 1, 2, 3]) for a, b in zip(*grids, strict=True)), *pair


def assert_holds(array, values, sharding):
    """Every shard is checked, replicas included, and bit for bit."""
    assert (array.shape, array.dtype, array.sharding) == (values.shape, values.dtype, sharding)
    indices = sharding.devices_indices_map(values.shape)
    assert {shard.device for shard in array.addressable_shards} == sharding.addressable_devices
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == values[indices[shard.device]].tobytes()


def run_together(script, count, *arguments):
    """Run a script as several processes that meet on loopback, and return what each printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    commands = [[sys.executable, str(script), address, str(count), str(n), *arguments] for n in range(count)]
    children = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for command in commands
    ]
    try:
        outputs = [child.communicate(timeout=240)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0] * count, "\n".join(outputs)
    return outputs
