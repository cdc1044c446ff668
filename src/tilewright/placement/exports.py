"""A layout in the terms of other software: partition specs, Accelerate and vLLM."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from tilewright.hardware import AcceleratorProfile
from tilewright.placement.errors import PlanError
from tilewright.placement.memory import PREFILL_CHUNK
from tilewright.placement.model import Tensor
from tilewright.placement.search import Candidate

Spec = tuple[str | tuple[str, ...] | None, ...]
_TORCH_DEVICES = {"xpu": "xpu", "gaudi": "hpu", "tpu": "xla", "neuron": "xla"}
_USUAL_SEQUENCES = 256
_VLLM_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class TensorPlacement:
    """Where a tensor goes on a mesh with the axes "data", "pipeline" and "tensor"."""

    name: str
    shape: tuple[int, ...]
    spec: Spec
    """For each axis, the mesh axis that splits it or None: the arguments of a `jax.sharding.PartitionSpec`."""
    stage: int
    sections: tuple[int, ...] = ()
    """The lengths of the matrices fused along the split axis, such as Q, K and V. Split each to keep heads whole."""
    expert_rank: int | None = None
    """With expert parallelism, the one device of the stage that holds it, counted over data, then tensor."""
    tied_to: str | None = None


def _placed(candidate: Candidate, tensor: Tensor, name: str, stage: int) -> Iterator[TensorPlacement]:
    layout = candidate.layout
    dealt = bool(tensor.experts) and layout.expert > 1
    axis = None if dealt or layout.tensor == 1 else tensor.split_axis(layout.tensor)
    spec: Spec = tuple("tensor" if each == axis else None for each in range(len(tensor.shape)))
    if "{expert}" in name and tensor.experts:
        for expert in range(tensor.experts):
            rank = expert * layout.expert // tensor.experts if dealt else None
            yield TensorPlacement(name.replace("{expert}", str(expert)), tensor.shape, spec, stage, expert_rank=rank)
    elif tensor.experts:
        yield TensorPlacement(
            name, (tensor.experts, *tensor.shape), (("data", "tensor") if dealt else None, *spec), stage
        )
    else:
        yield TensorPlacement(name, tensor.shape, spec, stage, tensor.sections)


def tensor_placements(candidate: Candidate) -> Iterator[TensorPlacement]:
    model, last = candidate.share.model, candidate.layout.pipeline - 1
    if model.origin == "count":
        raise PlanError("a parameter count names no tensors; plan from a config.json or the weights")

    def named(name: str) -> str:
        return name.removeprefix(model.base_prefix) if model.bare_names else name

    for tensor in model.before:
        yield from _placed(candidate, tensor, named(tensor.name), 0)
    for stage, (start, stop) in enumerate(pairwise(candidate.cuts)):
        for index in range(start, stop):
            for tensor in model.layers[index].tensors:
                yield from _placed(candidate, tensor, named(f"{model.layer_prefix}.{index}.{tensor.name}"), stage)
    for tensor in model.after:
        yield from _placed(candidate, tensor, named(tensor.name), last)
    if model.tied:
        name, table = model.tied
        yield replace(next(_placed(candidate, table, name, last)), tied_to=named(table.name))


def _torch_device(device: AcceleratorProfile) -> int | str:
    if device.kind in _TORCH_DEVICES:
        return f"{_TORCH_DEVICES[device.kind]}:{device.index}"
    return {"cpu": "cpu", "metal": "mps"}.get(device.kind, device.index)


def device_map(candidate: Candidate) -> dict[str, int | str]:
    """For a layout without tensor parallelism. It places the first replica."""
    model = candidate.share.model
    devices = [_torch_device(stage[0].devices[0]) for stage in candidate.stages]
    if len(devices) == 1:
        return {"": devices[0]}
    if len({stage[0].devices[0].node for stage in candidate.stages}) > 1:
        raise PlanError("a device map covers one machine, and this model needs several")
    if model.origin != "config":
        raise PlanError("a device map needs the names of the model's modules; plan from its config.json")

    def module(name: str) -> str:
        path = name.rpartition(".")[0]
        # BERT's embeddings and its prediction head have buffers and parameters of their own, so each moves as one.
        return next((path[: path.index(x) + len(x)] for x in ("embeddings", "cls.predictions") if x in path), path)

    mapping = dict.fromkeys([module(tensor.name) for tensor in model.before] + list(model.modules), devices[0])
    for device, (start, stop) in zip(devices, pairwise(candidate.cuts), strict=True):
        mapping |= {f"{model.layer_prefix}.{index}": device for index in range(start, stop)}
    mapping |= {module(tensor.name): devices[-1] for tensor in model.after}
    if model.tied:
        mapping[module(model.tied[0])] = devices[0]  # Accelerate keeps tied weights as one tensor.
    return mapping


def mesh_order(candidate: Candidate) -> list[AcceleratorProfile]:
    replicas = range(candidate.layout.data)
    return [device for replica in replicas for stage in candidate.stages for device in stage[replica].devices]


def vllm_flags(candidate: Candidate) -> list[str]:
    layout, workload, devices = candidate.layout, candidate.share.workload, mesh_order(candidate)
    if workload.train:
        raise PlanError("vLLM serves models, and this is a plan for training")
    if workload.kv != workload.floats and workload.kv.name != "fp8":
        raise PlanError(f"vLLM keeps its cache in the model's dtype or in fp8, not in {workload.kv.name}")
    flags: dict[str, object] = {
        "--tensor-parallel-size": layout.tensor,
        "--pipeline-parallel-size": layout.pipeline,
        "--data-parallel-size": layout.data,
        "--dtype": _VLLM_DTYPES[workload.floats.name],
        "--max-model-len": workload.context,
    }
    if candidate.share.model.generates:
        flags["--max-num-seqs"] = max(candidate.sequences, min(candidate.most_sequences, _USUAL_SEQUENCES))
        flags["--max-num-batched-tokens"] = max(PREFILL_CHUNK, candidate.sequences)
    if devices[0].kind != "cpu":
        usable = min((each.capacity_bytes - workload.reserve_on(each)) / (each.memory_bytes or 1) for each in devices)
        flags["--gpu-memory-utilization"] = math.floor(1000 * usable + 1e-6) / 1000
    if workload.weights.name == "fp8" and not workload.as_stored:
        flags["--quantization"] = "fp8"
    if workload.kv.name == "fp8":
        flags["--kv-cache-dtype"] = "fp8"
    return [str(word) for flag in flags.items() for word in flag] + ["--enable-expert-parallel"] * (layout.expert > 1)


def vllm_environment(candidate: Candidate) -> dict[str, str]:
    devices, environment = mesh_order(candidate), {}
    variable = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}.get(devices[0].kind)
    in_order = [device.index for device in devices] == list(range(len(devices)))
    if variable and not in_order and len({device.node for device in devices}) == 1:
        # Our numbers are those of the visible devices, so a UUID is the safer name.
        names = (device.uuid if device.uuid and device.kind == "cuda" else str(device.index) for device in devices)
        environment[variable] = ",".join(names)
    if candidate.layout.pipeline > 1 and candidate.share.model.origin != "count":
        environment["VLLM_PP_LAYER_PARTITION"] = ",".join(str(b - a) for a, b in pairwise(candidate.cuts))
    return environment
