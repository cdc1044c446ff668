"""Pairing a tree's leaves with their shardings, and refusing bad ones before anything moves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from tilewright.resharding.errors import ReshardError
from tilewright.resharding.tiling import as_tiling


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    target: Any


def name_of(path: tuple[Any, ...]) -> str:
    return f"x{jax.tree_util.keystr(path)}"


@contextmanager
def blame(path: tuple[Any, ...]) -> Iterator[None]:
    """Put a leaf's path at the head of any error about it."""
    try:
        yield
    except ReshardError as error:
        raise ReshardError(f"{name_of(path)}: {error.message}", hint=error.hint) from error.__cause__


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )


def _children(node: Any) -> tuple[list[Any], Any]:
    """One level of a tree: (key, child) pairs and the node's structure. A leaf has no key."""
    visits = iter([False])
    children, structure = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda _: next(visits, True))
    return children, structure


def _outline(node: Any) -> str:
    keys = [jax.tree_util.keystr(key) for key, _ in _children(node)[0] if key]
    return type(node).__name__ + (f" with {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}" if keys else "")


def _pairs(path: tuple[Any, ...], tree: Any, prefix: Any) -> Iterator[Leaf]:
    if isinstance(prefix, jax.sharding.Sharding):
        yield from (Leaf(path + rest, value, prefix) for rest, value in jax.tree_util.tree_leaves_with_path(tree))
        return
    if tree is None and prefix is None:
        return
    (values, structure), (shardings, expected) = _children(tree), _children(prefix)
    if prefix is None or isinstance(prefix, jax.sharding.PartitionSpec) or (shardings and not shardings[0][0]):
        hint = "Use NamedSharding(mesh, spec)." if isinstance(prefix, jax.sharding.PartitionSpec) else None
        raise ReshardError(f"{name_of(path)}: expected a jax.sharding.Sharding, got {type(prefix).__name__}", hint=hint)
    if structure != expected:
        ours, theirs = ({key for key, _ in children if key} for children in (values, shardings))
        odd = sorted(name_of(path + key) for key in ours ^ theirs) if type(tree) is type(prefix) else []
        raise ReshardError(
            f"{odd[0] if odd else name_of(path)}: the trees do not match: {name_of(path)} is {_outline(tree)}, "
            f"but its sharding is {_outline(prefix)}"
        )
    for (key, value), (_, sharding) in zip(values, shardings, strict=True):
        yield from _pairs(path + key, value, sharding)


def check_value(value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise ReshardError("cannot move a traced value", hint="Inside jax.jit, use jax.lax.with_sharding_constraint.")
    if isinstance(value, jax.Array):
        if value.is_deleted():
            raise ReshardError("the array has been deleted or donated")
    elif not isinstance(value, np.ndarray | np.generic | bool | int | float | complex):
        raise ReshardError(f"expected a JAX array, a NumPy array or a scalar, got {type(value).__name__}")
    else:
        try:
            jax.typeof(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise ReshardError(f"JAX cannot hold this value: {error}") from error


def checked_leaves(tree: Any, shardings: Any, *, allow_abstract: bool = False) -> list[Leaf]:
    leaves = list(_pairs((), tree, shardings))
    for path, value, target in leaves:
        with blame(path):
            if not (allow_abstract and isinstance(value, jax.ShapeDtypeStruct)):
                check_value(value)
            if isinstance(getattr(target, "mesh", None), jax.sharding.AbstractMesh):
                raise ReshardError("the sharding's mesh is abstract, and has no devices to move to")
            shape = np.shape(value)
            as_tiling(target, shape).grid(shape)
    return leaves
