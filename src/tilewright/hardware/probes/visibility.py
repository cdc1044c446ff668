"""The rules of `CUDA_VISIBLE_DEVICES` and its relatives."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.hardware.probes.host import whole


def visible(setting: str | None, uuids: Sequence[str], numbered: int | None = None) -> list[int]:
    """The positions that a setting selects, in its order. Only the first `numbered` can be chosen by number.

    An entry is a number or the unique start of a UUID. The list ends at the first entry that names nothing, and a
    repeated entry hides every device.
    """
    numbered = len(uuids) if numbered is None else numbered
    if setting is None:
        return list(range(numbered))
    chosen: list[int] = []
    for entry in (part.strip() for part in setting.split(",")):
        if (number := whole(entry)) is not None:
            matches = [number] if number < numbered else []
        else:
            matches = [position for position, uuid in enumerate(uuids) if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen
