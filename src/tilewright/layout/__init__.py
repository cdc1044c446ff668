"""One algebra of layouts, after AMD's CK Tile: it evaluates on ints, NumPy arrays and IR expressions."""

import importlib
from typing import TYPE_CHECKING

from tilewright.layout.adaptors import (
    TensorAdaptor,
    TensorDescriptor,
    chain_tensor_adaptors,
    make_naive_tensor_descriptor,
    make_single_stage_tensor_adaptor,
    packed_panels,
    transform_tensor_adaptor,
    transform_tensor_descriptor,
)
from tilewright.layout.coordinates import (
    TensorAdaptorCoordinate,
    make_tensor_adaptor_coordinate,
    move_tensor_adaptor_coordinate,
    move_tensor_adaptor_coordinate_efficient,
)
from tilewright.layout.distribution import TileDistribution, make_static_tile_distribution
from tilewright.layout.encoding import (
    TileDistributionEncoding,
    make_embed_tile_distribution_encoding,
    make_reduce_tile_distribution_encoding,
)
from tilewright.layout.indices import LayoutError, MultiIndex
from tilewright.layout.threads import get_global_thread_position, set_global_thread_position
from tilewright.layout.transforms import (
    EmbedTransform,
    FreezeTransform,
    IndexingTransform,
    InsertTransform,
    LeftPadTransform,
    MergeTransform,
    ModuloTransform,
    OffsetTransform,
    PadTransform,
    PassThroughTransform,
    ReplicateTransform,
    RightPadTransform,
    SliceTransform,
    Transform,
    UnmergeTransform,
    XorTransform,
)

if TYPE_CHECKING:
    from tilewright.layout.accesses import analyze_coalescing, analyze_coverage, max_vector_width
    from tilewright.layout.banks import BankReport, analyze_bank_conflicts
    from tilewright.layout.memory import Architecture, get_architecture
    from tilewright.layout.notations import to_cpp, to_cute, to_triton
    from tilewright.layout.ownership import explain
    from tilewright.layout.pages import to_html
    from tilewright.layout.parser import parse_encoding
    from tilewright.layout.pictures import to_svg
    from tilewright.layout.presets import get_default_variables, get_preset, preset_names
    from tilewright.layout.swizzles import Padding, Swizzle
    from tilewright.layout.views import (
        TensorView,
        make_naive_tensor_view,
        make_tensor_view,
        pad_tensor_view,
        transform_tensor_view,
    )
    from tilewright.layout.windows import (
        StaticDistributedTensor,
        TileWindow,
        make_static_distributed_tensor,
        make_tile_window,
        sweep_tile,
    )

__all__ = [
    "Architecture",
    "BankReport",
    "EmbedTransform",
    "FreezeTransform",
    "IndexingTransform",
    "InsertTransform",
    "LayoutError",
    "LeftPadTransform",
    "MergeTransform",
    "ModuloTransform",
    "MultiIndex",
    "OffsetTransform",
    "PadTransform",
    "Padding",
    "PassThroughTransform",
    "ReplicateTransform",
    "RightPadTransform",
    "SliceTransform",
    "StaticDistributedTensor",
    "Swizzle",
    "TensorAdaptor",
    "TensorAdaptorCoordinate",
    "TensorDescriptor",
    "TensorView",
    "TileDistribution",
    "TileDistributionEncoding",
    "TileWindow",
    "Transform",
    "UnmergeTransform",
    "XorTransform",
    "analyze_bank_conflicts",
    "analyze_coalescing",
    "analyze_coverage",
    "chain_tensor_adaptors",
    "explain",
    "get_architecture",
    "get_default_variables",
    "get_global_thread_position",
    "get_preset",
    "make_embed_tile_distribution_encoding",
    "make_naive_tensor_descriptor",
    "make_naive_tensor_view",
    "make_reduce_tile_distribution_encoding",
    "make_single_stage_tensor_adaptor",
    "make_static_distributed_tensor",
    "make_static_tile_distribution",
    "make_tensor_adaptor_coordinate",
    "make_tensor_view",
    "make_tile_window",
    "max_vector_width",
    "move_tensor_adaptor_coordinate",
    "move_tensor_adaptor_coordinate_efficient",
    "packed_panels",
    "pad_tensor_view",
    "parse_encoding",
    "preset_names",
    "set_global_thread_position",
    "sweep_tile",
    "to_cpp",
    "to_cute",
    "to_html",
    "to_svg",
    "to_triton",
    "transform_tensor_adaptor",
    "transform_tensor_descriptor",
    "transform_tensor_view",
]

# The compiler needs only the algebra, so the rest loads on first use.
_LAZY = {
    "accesses": ("analyze_coalescing", "analyze_coverage", "max_vector_width"),
    "banks": ("BankReport", "analyze_bank_conflicts"),
    "memory": ("Architecture", "get_architecture"),
    "notations": ("to_cpp", "to_cute", "to_triton"),
    "ownership": ("explain",),
    "pages": ("to_html",),
    "parser": ("parse_encoding",),
    "pictures": ("to_svg",),
    "presets": ("get_default_variables", "get_preset", "preset_names"),
    "swizzles": ("Padding", "Swizzle"),
    "views": ("TensorView", "make_naive_tensor_view", "make_tensor_view", "pad_tensor_view", "transform_tensor_view"),
    "windows": (
        "StaticDistributedTensor",
        "TileWindow",
        "make_static_distributed_tensor",
        "make_tile_window",
        "sweep_tile",
    ),
}


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
