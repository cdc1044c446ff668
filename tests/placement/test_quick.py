import random

import pytest

from tilewright import TilewrightError
from tilewright.hardware import AcceleratorProfile, AcceleratorRegistry, GaudiGeneration, TpuVersion
from tilewright.placement import (
    DataParallel,
    ModelShard,
    PipelineParallel,
    QuantizationLevel,
    ShardingPlan,
    SingleDevice,
    TensorParallel,
    plan_sharding,
)

GIB, B = 1 << 30, 10**9
CPU = AcceleratorProfile.cpu(16 * GIB)
FP32, FP16, BF16, INT4 = map(QuantizationLevel, ("none", "float16", "bfloat16", "int4"))


def machine(*accelerators):
    return AcceleratorRegistry.from_profiles([CPU, *accelerators])


def cards(*gibibytes):
    return machine(*(AcceleratorProfile.cuda(index, size * GIB) for index, size in enumerate(gibibytes)))


def test_each_strategy_knows_its_devices():
    strategies = (
        SingleDevice(),
        PipelineParallel(num_stages=4),
        TensorParallel(num_devices=8),
        DataParallel(num_replicas=2),
    )
    assert [each.min_devices() for each in strategies] == [1, 4, 8, 2]


@pytest.mark.parametrize(("layers", "count", "valid"), [((0, 31), 32, True), ((5, 5), 1, True), ((10, 5), 0, False)])
def test_layer_ranges_are_inclusive(layers, count, valid):
    shard = ModelShard(0, layers, CPU, 0)
    assert (shard.num_layers(), shard.is_valid()) == (count, valid)


@pytest.mark.parametrize(
    ("registry", "parameters", "level", "strategy", "devices"),
    [
        (AcceleratorRegistry(), B, INT4, SingleDevice(), "cpu:0"),
        (machine(*(AcceleratorProfile.tpu(n, 1, TpuVersion.V5P) for n in range(4))), 70 * B, BF16, TensorParallel(4),
         "tpu:0 tpu:1 tpu:2 tpu:3"),
        (cards(8, 8), 7 * B, FP16, PipelineParallel(2), "cuda:0 cuda:1"),
        (cards(80), 7 * B, FP16, SingleDevice(), "cuda:0"),
        (machine(*(AcceleratorProfile.gaudi(n, GaudiGeneration.GAUDI3) for n in range(2))), 70 * B, BF16,
         PipelineParallel(2), "gaudi:0 gaudi:1"),
        (machine(AcceleratorProfile.cuda(0, 600_000_000)), B, INT4, SingleDevice(), "cuda:0"),
        (machine(AcceleratorProfile.cuda(0, 599_999_999)), B, INT4, SingleDevice(), "cpu:0"),
        (cards(24), B, FP16, SingleDevice(), "cuda:0"),
        (cards(40, 40, 40), 30 * B, FP16, PipelineParallel(3), "cuda:0 cuda:1 cuda:2"),
        (cards(80, 8), 7 * B, FP16, SingleDevice(), "cuda:0"),
        (cards(8, 80), 13 * B, FP16, SingleDevice(), "cuda:1"),
        (cards(1, 1, 1, 1), 1_250_000_000, FP16, PipelineParallel(4), "cuda:0 cuda:1 cuda:2 cuda:3"),
    ],
)  # fmt: skip
def test_strategies(registry, parameters, level, strategy, devices):
    plan = plan_sharding(registry, parameters, level)
    assert plan.strategy == strategy and [shard.device.name for shard in plan.shards] == devices.split()
    assert plan.fits_in_memory(registry) and plan.estimated_tokens_per_sec > 0
    assert plan.shards[0].layer_range[0] == 0 and all(shard.is_valid() for shard in plan.shards)


def test_what_fits_nowhere_goes_to_the_cpu_and_says_so():
    switched_off, two_vendors = (
        cards(800),
        machine(AcceleratorProfile.cuda(0, 200 * GIB), AcceleratorProfile.rocm(0, 200 * GIB)),
    )
    switched_off.profiles[1].available = False
    for registry in (machine(), switched_off, two_vendors):
        plan = plan_sharding(registry, 70 * B, FP32)
        assert (plan.strategy, plan.shards[0].device, plan.fits_in_memory(registry)) == (SingleDevice(), CPU, False)
    assert plan_sharding(AcceleratorRegistry(), 70 * B, FP32).shards[0].device.kind == "cpu"


def test_a_fit_is_judged_device_by_device():
    assert not ShardingPlan([ModelShard(0, (0, 0), CPU, 999 * GIB)], SingleDevice(), 999 * GIB, None).fits_in_memory(
        machine()
    )
    registry = cards(80, 8)
    halves = [ModelShard(n, (n, n), registry.profiles[1 + n], 15_600_000_000) for n in range(2)]
    assert not ShardingPlan(halves, PipelineParallel(2), 31_200_000_000).fits_in_memory(registry)


def test_no_parameters_and_no_devices():
    plan = plan_sharding(AcceleratorRegistry(), 0, FP16)
    assert (plan.strategy, plan.total_memory_bytes, plan.estimated_tokens_per_sec) == (SingleDevice(), 0, None)
    plan = plan_sharding(AcceleratorRegistry([]), B, FP16)
    assert (plan.strategy, plan.shards) == (DataParallel(0), [])


def test_a_pipeline_is_in_proportion_to_memory():
    plan = plan_sharding(cards(120, 40), 70 * B, FP16)
    assert [(shard.layer_range, shard.memory_bytes) for shard in plan.shards] == [
        ((0, 59), 126 * B),
        ((60, 79), 42 * B),
    ]


def test_replicas():
    plan = plan_sharding(cards(24, 8, 24), 7 * B, FP16, replicate=True)
    assert plan.strategy == DataParallel(2) and [shard.device.index for shard in plan.shards] == [0, 2]


@pytest.mark.parametrize("count", [1, 2])
def test_speed_is_below_bandwidth_over_bytes_and_near_it(count):
    for parameters in (count * 20 * B, count * 30 * B):
        speed = plan_sharding(AcceleratorRegistry.parse(f"{count}xh100"), parameters, BF16).estimated_tokens_per_sec
        assert 0.5 < speed / (count * 3350e9 / (2 * parameters)) < 1


def test_random_machines_get_every_layer_once_and_no_overfilled_card():
    rng = random.Random(7)
    for _ in range(300):
        sizes = [rng.choice([1, 8, 24, 80]) for _ in range(rng.choice([1, 2, 3, 5, 40]))]
        parameters = int(rng.uniform(0.02, 0.5) * sum(sizes) * GIB)
        plan = plan_sharding(cards(*sizes), parameters, FP16)
        layers = [layer for shard in plan.shards for layer in range(shard.layer_range[0], shard.layer_range[1] + 1)]
        assert layers == list(range(len(layers))) and all(shard.is_valid() for shard in plan.shards)
        assert sum(shard.memory_bytes for shard in plan.shards) == parameters * 2 + parameters * 2 // 5
        on_cards = [shard for shard in plan.shards if shard.device.kind == "cuda"]
        assert all(shard.memory_bytes <= sizes[shard.device.index] * GIB for shard in on_cards)


@pytest.mark.parametrize(
    "arguments", [(machine(), -1, FP16), (machine(), "lots", FP16), (machine(), B, "int3"), ([], B, FP16)]
)
def test_bad_arguments(arguments):
    with pytest.raises(TilewrightError):
        plan_sharding(*arguments)
