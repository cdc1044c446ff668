"""`torch.compile` for a GPU. Its tensors are the host's, in the emulator or on the mock driver, or else fake."""

import pytest
import torch
import torch.nn.functional as F
from emulator.libraries import TORCH_STREAM, place_tensor
from emulator.test_launch import driver, torch_stream  # noqa: F401
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch_backend.support import assert_like_eager, check

from tilewright.hardware import gpu_target
from tilewright.integrations.torch import compiler, devices, report
from tilewright.integrations.torch.partition import partition
from tilewright.integrations.torch.translation import Translation, name_of
from tilewright.runtime.gpu.emulated import EmulatedDevice
from tilewright.runtime.program import Build

aten, EMULATED = torch.ops.aten, {"target": "cuda-emulator"}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def test_regions_between_operations_that_pytorch_keeps(monkeypatch):
    def function(x, w):
        return (x @ w).relu().sort(0).values.T * 2

    launched, launch = [], EmulatedDevice.launch
    monkeypatch.setattr(EmulatedDevice, "launch", lambda *given: launched.append(launch(*given)))
    made = check(function, torch.randn(16)[1:].view(5, 3), torch.randn(3, 6), fallbacks=["sort"], options=EMULATED)
    assert len(made.kernels) == 2 and len(launched) == 3, "one more launch aligns x"


def test_misaligned_inputs_with_gaps_or_repeats():
    x, y = torch.randn(40, 60)[:, 1::3], torch.randn(21)[1:].expand(40, 20)
    check(lambda x, y: x - y, x, y, options=EMULATED)


def test_a_misaligned_cache_is_written_in_place_and_a_bad_index_is_pytorchs_error():
    def function(cache, at, new):
        return cache.index_copy_(0, at, new).sum(0)

    memory, new = torch.zeros(13), torch.randn(2, 3)
    cache, expected = memory[1:].view(4, 3), torch.zeros(4, 3)
    compiled = torch.compile(function, backend="tilewright", options=EMULATED)
    for at in torch.tensor([[3, 1], [0, 1]]):
        assert_like_eager((compiled(cache, at, new), cache), (function(expected, at, new), expected))
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor([4, 1]), new)


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attention_operations_of_cuda(kind):
    def attention(q, k, v):
        options = () if kind == "flash" else (None, False)
        return getattr(aten, f"_scaled_dot_product_{kind}_attention")(q, k, v, *options, 0.0, True, scale=0.5)[0]

    q, k, v = torch.randn(3, 1, 5, 2, 8).transpose(2, 3)
    # Only tracing can run them on the host. The kernels for a CPU share the rule, and compile sooner.
    found = torch.compile(attention, backend="tilewright", fullgraph=True)(q, k, v)
    assert_like_eager(found, F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5))


def steps_of(function, *places):
    with FakeTensorMode():
        graph = make_fx(function, tracing_mode="fake")(*(torch.empty(4, device=each) for each in places)).graph
    parts = partition(graph, ())
    return [
        (str(step.device), *map(name_of, step.members)) if isinstance(step, Translation) else parts.reasons[step]
        for step in parts.steps
        if not isinstance(step, Translation) or step.members
    ]


def test_a_region_keeps_to_one_device(driver):  # noqa: F811
    def function(a, b, c):
        return aten.mul(aten.exp(aten.neg(a)), aten.sum(c)), aten.sin(b)

    found = steps_of(function, "cuda:0", "cuda:1", "cpu")
    assert found == [("cuda:0", "neg", "exp"), ("cpu", "sum"), "a tensor is on cpu, not on cuda:0", ("cuda:1", "sin")]


@pytest.mark.parametrize(
    ("count", "major", "reason"), [(0, 8, "sees no CUDA device"), (1, 7, "sm_76, which is too old")]
)
def test_a_gpu_that_we_cannot_use_is_left_to_pytorch(driver, count, major, reason):  # noqa: F811
    driver.devices, driver.attributes["COMPUTE_CAPABILITY_MAJOR"] = count, major
    (step,) = steps_of(lambda a: aten.neg(a), "cuda:0")
    assert reason in step


@pytest.mark.usefixtures("torch_stream")
def test_the_stream_and_the_allocator_are_pytorchs_and_a_call_is_captured(driver, monkeypatch):  # noqa: F811
    def function(table, at):
        return (table[at] - table[at].sum(0)).flip(0)

    def placing(allocate):
        return lambda *given, **options: place_tensor(driver, allocate(*given, **options))

    def device_at_0(place):
        device = real_device(torch.device("cuda:0"))
        device._place = place
        return device

    table, at, real_device = torch.randn(5, 3), torch.tensor([4, 0, -2]), devices._TorchDevice
    monkeypatch.setattr(compiler, "build_for", lambda *_: Build(gpu_target("cuda"), 1))
    monkeypatch.setattr(
        "tilewright.integrations.torch.regions.allocator", lambda *layout: placing(devices.allocator(*layout))
    )
    monkeypatch.setattr(devices, "_TorchDevice", device_at_0)
    monkeypatch.setattr(devices, "torch", allocating := type(torch)("torch"))
    vars(allocating).update(vars(torch), empty=placing(torch.empty))
    compiled = torch.compile(function, backend="tilewright")
    with report() as made:
        assert_like_eager(compiled(place_tensor(driver, table), place_tensor(driver, at)), function(table, at))
    with driver.capture() as replay:
        result = compiled(table, at)
    table.mul_(3), at.copy_(torch.tensor([1, 1, 2]))
    replay()
    assert_like_eager(result, function(table, at))
    assert not made.fallbacks and {stream for *_, stream in driver.launches} == {TORCH_STREAM}
    assert driver.named("cuMemsetD8Async") and not driver.named("cuMemAllocFromPoolAsync")


def test_only_the_emulator_can_be_named():
    with pytest.raises(Exception, match="each operation runs on the device of its tensors"):
        torch.compile(lambda x: x + 1, backend="tilewright", options={"target": "cuda"})(torch.ones(2))
