"""The operators skip the compiler's checks of races and unwritten reads, so each form of kernel passes them here."""

import pytest

from tilewright.driver.recipes import Recipe, checked
from tilewright.hardware import cpu_target
from tilewright.ops.attention_kernels import Attention, attention_kernel
from tilewright.ops.blocked import blocked_kernel
from tilewright.ops.product import Epilogue, Product
from tilewright.ops.rowwise import row_kernel
from tilewright.ops.thin import thin_kernel
from tilewright.testing import assert_structural_equal

CPU = cpu_target("cpu")
GATE = Epilogue(lambda total, gate, scale: total * gate * scale, (("float32", True), ("float32", False)), "float32")


@pytest.fixture(autouse=True)
def functions_for_kernels(monkeypatch):
    monkeypatch.setattr(Recipe, "kernel", lambda recipe: recipe.func)


def assert_vetted(func):
    placed = checked(func)
    assert_structural_equal(placed, func)
    assert placed.script() == func.script(), "a local buffer is not where it must be"


@pytest.mark.parametrize(
    "product",
    [
        Product("float32", "float32", "panels", epilogue=GATE),
        Product("bfloat16", "int8", "panels", bias=True, activation="gelu", residual=True),
        Product("float32", "float32", "nk", x_transposed=True),
        Product("int8", "int8", "kn", batched=True),
    ],
)
def test_products(product):
    assert_vetted(blocked_kernel.__wrapped__(product, CPU))
    for one_row in (False, True):
        assert_vetted(thin_kernel.__wrapped__(product, CPU, one_row=one_row))


@pytest.mark.parametrize("decoding", [False, True])
def test_attention(decoding):
    assert_vetted(attention_kernel.__wrapped__(Attention("float32", 20, 14, 2, True, "bool"), CPU, decoding=decoding))


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm"])
def test_rows(name):
    for streams in (False, True):
        assert_vetted(row_kernel.__wrapped__(name, "float32", None, None, streams=streams))
