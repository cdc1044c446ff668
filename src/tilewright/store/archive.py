"""The file that `tw.export` writes: a signature, a version, a checksum, a JSON manifest and object code."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Sequence
from typing import Any

from tilewright.store.files import StoreError, read_file, replace_file

FORMAT_VERSION = 1
"""It covers the calling convention of the kernels as well as the layout of the file."""
_SIGNATURE = b"\x89TILEWRIGHT\n"
_HEAD = struct.Struct(f"<{len(_SIGNATURE)}sI32s")


def write(path: str | os.PathLike[str], manifest: dict[str, Any], objects: Sequence[bytes]) -> None:
    """The manifest refers to each piece of object code by its place in `objects`."""
    index = json.dumps({**manifest, "objects": [len(code) for code in objects]}).encode()
    body = b"".join([index, b"\n", *objects])
    replace_file(path, _HEAD.pack(_SIGNATURE, FORMAT_VERSION, hashlib.sha256(body).digest()) + body)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], list[bytes]]:
    data = read_file(path)
    if not data.startswith(_SIGNATURE) or len(data) < _HEAD.size:
        raise StoreError(f"{path} is not a file from tw.export, or its start is damaged")
    (_, version, digest), body = _HEAD.unpack_from(data), data[_HEAD.size :]
    if version != FORMAT_VERSION:
        raise StoreError(
            f"{path} has format {version}, and this Tilewright reads format {FORMAT_VERSION}",
            hint="Load it with the version that wrote it, or export it again.",
        )
    if hashlib.sha256(body).digest() != digest:
        raise StoreError(
            f"{path} is damaged: its contents do not match their checksum", hint="Copy or export it again."
        )
    index = body[: body.index(b"\n") + 1]
    manifest, objects, start = json.loads(index), [], len(index)
    for length in manifest["objects"]:
        objects.append(body[start : start + length])
        start += length
    return manifest, objects
