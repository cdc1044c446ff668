"""What lowering a graph needs to know of the machine that it is for."""

from __future__ import annotations

from tilewright.backends import backend_for
from tilewright.backends.library import ImageTiles, Library, Panels
from tilewright.runtime.program import Build


def library_of(build: Build) -> Library:
    return backend_for(build.target).library


def panels_for(build: Build) -> Panels:
    """Only a graph that is lowered for a library with panels has packed weights."""
    panels = library_of(build).panels
    assert panels
    return panels


def image_tiles_for(build: Build) -> ImageTiles:
    tiles = library_of(build).image_tiles
    assert tiles
    return tiles
