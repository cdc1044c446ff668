"""Plan GPT-2 for four devices, load it, run an MLP block with Tilewright kernels, move to two devices, run it again.

python examples/jax_gpt2.py                   # one process with four host devices
python examples/jax_gpt2.py --processes 2     # two processes with two each, on loopback

It needs the `jax` and `hub` extras, and downloads 550 MB unless --model names a folder.
"""

import argparse
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax import P

import tilewright as tw
from tilewright import script as T
from tilewright.integrations import jax as twj
from tilewright.resharding import plan_reshard

MLP = ("h.0.mlp.c_fc.weight", "h.0.mlp.c_fc.bias", "h.0.mlp.c_proj.weight", "h.0.mlp.c_proj.bias")
TOKENS = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290]  # "The quick brown fox jumps over the lazy dog"


@tw.jit
def expand(x: T.handle, w: T.handle, b: T.handle, y: T.handle):
    m, n, k = T.int64(), T.int64(), T.int64()
    X = T.match_buffer(x, (m, k))
    W = T.match_buffer(w, (k, n))
    B = T.match_buffer(b, (n,))
    Y = T.match_buffer(y, (m, n))
    S = T.alloc_buffer((m, n))
    for i, j, r in T.grid(m, n, k):
        with T.block("product"):
            vi, vj, vr = T.axis.remap("SSR", [i, j, r])
            with T.init():
                S[vi, vj] = 0.0
            S[vi, vj] = S[vi, vj] + X[vi, vr] * W[vr, vj]
    for i, j in T.grid(m, n):
        with T.block("gelu"):
            vi, vj = T.axis.remap("SS", [i, j])
            h = S[vi, vj] + B[vj]
            Y[vi, vj] = 0.5 * h * (1.0 + T.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))


@tw.jit
def project(x: T.handle, w: T.handle, y: T.handle):
    m, n, k = T.int64(), T.int64(), T.int64()
    X = T.match_buffer(x, (m, k))
    W = T.match_buffer(w, (k, n))
    Y = T.match_buffer(y, (m, n))
    for i, j, r in T.grid(m, n, k):
        with T.block("product"):
            vi, vj, vr = T.axis.remap("SSR", [i, j, r])
            with T.init():
                Y[vi, vj] = 0.0
            Y[vi, vj] = Y[vi, vj] + X[vi, vr] * W[vr, vj]


def run_mlp(plan, weights, x):
    """Each device computes a slice of the hidden layer, and the partial outputs are summed."""
    tensors = [weights[plan.tensor(name).name] for name in MLP]
    mesh = tensors[0].sharding.mesh

    def block(x, up, up_bias, down, down_bias):
        hidden = twj.function(expand)(x, up, up_bias)
        return jax.lax.psum(twj.function(project)(hidden, down), "tensor") + down_bias

    specs = (P(), *(tensor.sharding.spec for tensor in tensors))
    mapped = jax.jit(jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=P()))
    return np.asarray(mapped(tw.reshard(x, jax.NamedSharding(mesh, P())), *tensors).addressable_data(0))


def reference(folder, plan):
    """The block's input for some tokens, and its output by NumPy alone."""
    from safetensors import safe_open

    with safe_open(Path(folder, "model.safetensors"), framework="numpy") as file:
        table = file.get_slice(plan.tensor("wte.weight").name)
        x = np.stack([table[token % table.get_shape()[0]] for token in TOKENS])
        up, up_bias, down, down_bias = (file.get_tensor(plan.tensor(name).name).astype(float) for name in MLP)
    h = x @ up + up_bias
    return x, 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ down + down_bias


def demonstrate(folder):
    say = print if jax.process_index() == 0 else lambda *_: None
    four = tw.plan(folder, "4xcpu", tensor_parallel=4)
    two = tw.plan(folder, "2xcpu", tensor_parallel=2)
    x, expected = reference(folder, four)
    say(four)

    weights = twj.load(four, folder)
    before = run_mlp(four, weights, x)
    np.testing.assert_allclose(before, expected, atol=1e-4, rtol=1e-4)
    say(f"\nOn four devices, the largest difference from NumPy is {abs(before - expected).max():.1e}.\n")

    targets = twj.shardings(two, jax.devices()[:2])
    name = four.tensor(MLP[0]).name
    say(f"{name}:", plan_reshard(weights[name].shape, weights[name].dtype, weights[name].sharding, targets[name]))
    weights = tw.reshard(weights, targets, donate=True, method="planned")

    if targets[name].addressable_devices:  # with two processes, the model now lives wholly in the first
        after = run_mlp(two, weights, x)
        np.testing.assert_allclose(after, before, atol=1e-4, rtol=1e-4)
        say(f"\nOn two devices, the output is the same, to within {abs(after - before).max():.1e}.")


def launch(folder, count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--model", folder, "--processes", str(count), "--coordinator", address]
    children = [subprocess.Popen([*command, "--process-id", str(number)]) for number in range(count)]
    try:
        return int(any(child.wait() for child in children))
    finally:
        for child in children:
            child.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--processes", type=int, choices=(1, 2), default=1)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--process-id", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.model
    if not Path(folder).is_dir():
        from huggingface_hub import hf_hub_download

        hf_hub_download(folder, "config.json")
        folder = str(Path(hf_hub_download(folder, "model.safetensors")).parent)
    if options.processes > 1 and options.coordinator is None:
        return launch(folder, options.processes)

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // options.processes)
    if options.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=options.coordinator,
        )
    demonstrate(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
