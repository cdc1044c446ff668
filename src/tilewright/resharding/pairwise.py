"""Point-to-point schedules. A piece is a tile of the coarsest grid that refines both the source's and the target's."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.resharding.grids import Grid, invert, join, parents, places


class Message(NamedTuple):
    """One piece, with its row-major place in the sender's tile and in the receiver's. A device may send to itself.

    A relayed piece is read from the sender's new tile, where an earlier round put it.
    """

    sender: int
    receiver: int
    read: int
    write: int
    relayed: bool = False


def missing_elements(
    shape: Grid, before: Grid, after: Grid, held: Sequence[int | None], wanted: Sequence[int | None]
) -> int:
    """The elements that devices want and do not hold: the least that any plan can move."""
    sides = [(size // old, size // new, old, new) for size, old, new in zip(shape, before, after, strict=True)][::-1]
    tile, total = math.prod(side[1] for side in sides), 0
    for have, want in zip(held, wanted, strict=True):
        if want is None:
            continue
        overlap = 0
        if have is not None:
            overlap = 1
            for old_length, new_length, old, new in sides:
                a, b = have % old * old_length, want % new * new_length
                overlap *= max(0, min(a + old_length, b + new_length) - max(a, b))
                have, want = have // old, want // new
        total += tile - overlap
    return total


def schedule(
    before: Grid, after: Grid, held: Sequence[int | None], wanted: Sequence[int | None]
) -> tuple[tuple[Message, ...], ...]:
    """Give each piece a sender and the earliest round in which both ends are free.

    A piece comes from the receiver itself if it can, and otherwise from the replica that has sent least. If a device
    that has received the piece could pass it on sooner, it does, so a broadcast takes a logarithmic number of rounds.
    """
    pieces = join(before, after)
    owner, read, write = parents(pieces, before), places(pieces, before), places(pieces, after)
    needs = invert(parents(pieces, after))
    replicas = invert(-1 if tile is None else tile for tile in held)
    load = [0] * len(held)
    # A round is one bit, and these are the rounds in which each device is busy.
    sending, receiving = [0] * len(held), [0] * len(held)
    relays: dict[int, list[tuple[int, int]]] = defaultdict(list)  # for each piece, a heap of (last round, device)
    rounds = defaultdict(list)
    receivers = [(device, needs[tile]) for device, tile in enumerate(wanted) if tile is not None]
    for turn in range(len(needs[0])):
        for number, (receiver, wishes) in enumerate(receivers):
            # Receivers start at different pieces, so that they do not all queue for one sender.
            piece = wishes[(turn + number) % len(wishes)]
            local = held[receiver] == owner[piece]
            sender = receiver if local else min(replicas[owner[piece]], key=load.__getitem__)
            when = _first_free(sending[sender] | receiving[receiver])
            message = Message(sender, receiver, read[piece], write[piece])
            if not local and relays[piece]:
                since, relay = relays[piece][0]
                if (sooner := _first_free(sending[relay] | receiving[receiver] | (2 * since - 1))) < when:
                    when, message = sooner, Message(relay, receiver, write[piece], write[piece], relayed=True)
                    heapq.heapreplace(relays[piece], (when, relay))
            if not local:
                load[message.sender] += 1
                heapq.heappush(relays[piece], (when, receiver))
            sending[message.sender] |= when
            receiving[receiver] |= when
            rounds[when].append(message)
    return tuple(tuple(rounds[when]) for when in sorted(rounds))


def _first_free(busy: int) -> int:
    return ~busy & (busy + 1)
