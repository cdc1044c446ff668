"""One algebra of layouts, after AMD's CK Tile: it evaluates on ints, NumPy arrays and IR expressions."""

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

__all__ = [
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
    "PassThroughTransform",
    "ReplicateTransform",
    "RightPadTransform",
    "SliceTransform",
    "TensorAdaptor",
    "TensorAdaptorCoordinate",
    "TensorDescriptor",
    "TileDistribution",
    "TileDistributionEncoding",
    "Transform",
    "UnmergeTransform",
    "XorTransform",
    "chain_tensor_adaptors",
    "get_global_thread_position",
    "make_embed_tile_distribution_encoding",
    "make_naive_tensor_descriptor",
    "make_reduce_tile_distribution_encoding",
    "make_single_stage_tensor_adaptor",
    "make_static_tile_distribution",
    "make_tensor_adaptor_coordinate",
    "move_tensor_adaptor_coordinate",
    "move_tensor_adaptor_coordinate_efficient",
    "packed_panels",
    "set_global_thread_position",
    "transform_tensor_adaptor",
    "transform_tensor_descriptor",
]
