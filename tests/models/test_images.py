import numpy as np
import pytest
import torch
from models.kit import kinds
from torch import nn

import tilewright as tw


def check(net, *shapes):
    """One compile for all the shapes, against PyTorch in float64."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    sizes = [{axis: torch.export.Dim.DYNAMIC for axis in range(4) if len({each[axis] for each in shapes}) > 1}]
    model = tw.compile_model(net.eval(), inputs[0], dynamic_shapes=sizes)
    for x in inputs:
        with torch.no_grad():
            torch.testing.assert_close(model(x)[0], net.double()(x.double()).float(), rtol=1e-5, atol=1e-5)
    return kinds(model)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.inner = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return (x + self.inner(x)).relu()


def test_winograd_at_any_size_with_partial_tiles_and_vectors():
    net = nn.Sequential(nn.Conv2d(16, 21, 3, padding=(2, 0)), Residual(21))
    assert check(net, (2, 16, 9, 14), (1, 16, 4, 5), (3, 16, 6, 11)).count("winograd") == 2


def test_a_small_image_takes_the_smaller_winograd():
    assert "winograd" in check(Residual(32), (1, 32, 9, 8))


def test_zeros_around_an_input_become_the_convolutions_padding():
    net = nn.Sequential(
        nn.ZeroPad2d((0, 1, 2, 0)),
        nn.Conv2d(3, 24, 3, stride=2, padding=(0, 1)),
        nn.ZeroPad2d((4, 0, 0, 5)),
        nn.Conv2d(24, 24, 3, stride=2, groups=24),
        nn.ZeroPad2d((1, 0, 1, 2)),
        nn.Conv2d(24, 24, 3),
    )
    found = check(net, (2, 3, 19, 61), (1, 3, 30, 61))
    assert found[found.index("convolution") :][:3] == ["convolution", "depthwise", "winograd in"]


@pytest.mark.parametrize("padding", [nn.ConstantPad2d(1, 0.5), nn.ZeroPad2d((2, -1, -1, 1)), nn.ReflectionPad2d(1)])
def test_other_padding_stays_as_it_is(padding):
    check(nn.Sequential(padding, nn.Conv2d(4, 4, 3, groups=4)), (1, 4, 7, 9))


def test_a_norm_over_a_large_channels_last_image_is_applied_in_the_order_of_memory():
    net = nn.Sequential(nn.Conv2d(3, 20, 1), nn.InstanceNorm2d(20), nn.SiLU(), nn.Conv2d(20, 8, 1))
    assert check(net, (2, 3, 30, 31))[-5:-2] == ["reduction", "reduction", "elementwise"]


class Joined(nn.Module):
    def __init__(self, count, after):
        super().__init__()
        self.branches, self.after = nn.ModuleList(nn.Conv2d(3, 10, 1) for _ in range(count)), after

    def forward(self, x):
        return self.after(torch.cat([each(x).relu() for each in self.branches], 1))


@pytest.mark.parametrize("count", [2, 6])
def test_what_follows_a_concatenation_joins_the_kernels_of_its_parts(count):
    net = Joined(count, nn.Sequential(nn.Hardtanh(), nn.MaxPool2d(2), nn.Flatten()))
    assert check(net, (1, 3, 6, 9))[: count + 1] == ["linear"] * count + ["pooling"]


def test_shuffled_channels_stay_last():
    net = Joined(2, nn.Sequential(nn.ChannelShuffle(2), nn.Conv2d(20, 20, 3, groups=20)))
    found = check(net, (2, 3, 6, 9), (3, 3, 6, 9))
    assert found[found.index("depthwise") - 2 :][:3] == ["linear", "elementwise", "depthwise"]


def test_windows_are_read_in_place_and_padding_is_not_stored():
    net = nn.Sequential(
        nn.Conv2d(3, 19, (3, 2), stride=2, padding=1, dilation=(2, 1)),
        nn.Conv2d(19, 19, (2, 5), stride=(1, 2), padding=(1, 3), dilation=(3, 2), groups=19),
        nn.ReLU6(),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.Flatten(),
    )
    found = check(net, (2, 3, 17, 141))
    assert [kind for kind in found if kind != "elementwise"] == ["convolution", "depthwise", "pooling", "pooling"]


@pytest.mark.parametrize("stride", [1, 2])
def test_torch_compile_sees_new_filters(stride):
    net, x = nn.Conv2d(16, 16, 3, stride, 1).eval(), torch.randn(1, 16, 12, 50)
    compiled = torch.compile(net, backend="tilewright")
    with torch.no_grad():
        for _ in range(2):
            np.testing.assert_allclose(compiled(x), net(x), rtol=1e-4, atol=1e-4)
            net.weight.mul_(-2)


def test_depthwise_filters_may_start_anywhere_in_their_memory():
    def second(x, bank):
        return nn.functional.conv2d(x, bank[1].permute(2, 0, 1)[:, None], groups=8)

    torch.manual_seed(0)
    x, bank = torch.randn(1, 8, 6, 6), torch.randn(2, 3, 3, 8)
    torch.testing.assert_close(torch.compile(second, backend="tilewright")(x, bank), second(x, bank))


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "options"),
    [
        (4, 4, 6, {"padding": 1}),
        (3, 2, 8, {"stride": 2, "padding": (2, 0)}),
        (1, 2, 4, {"dilation": 2}),
        (5, 12, 2, {"padding": 1, "stride": (1, 3)}),
        (16, 32, 3, {"padding": 1}),
    ],
)
def test_groups_are_read_in_place(inputs, outputs, groups, options):
    net = nn.Sequential(nn.Conv2d(inputs * groups, outputs * groups, (3, 2), groups=groups, **options), nn.SiLU())
    assert "grouped" in check(net, (2, inputs * groups, 11, 19), (1, inputs * groups, 9, 7))


def test_groups_that_straddle_vectors_become_products():
    assert "grouped" not in check(nn.Conv2d(6, 15, 3, groups=3), (2, 6, 7, 8))


def test_a_nan_stays_in_its_group_and_torch_compile_sees_new_grouped_filters():
    net, x = nn.Conv2d(16, 16, 3, padding=1, groups=8).eval(), torch.randn(1, 16, 6, 9)
    x[0, 3, 2, 2] = torch.nan
    compiled = torch.compile(net, backend="tilewright")
    with torch.no_grad():
        for _ in range(2):
            np.testing.assert_allclose(compiled(x), net(x), rtol=1e-4, atol=1e-4)
            net.weight.mul_(-2)
