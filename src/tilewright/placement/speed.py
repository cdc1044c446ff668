"""The speed model: a roofline for each stage, plus communication. Both planners use it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.placement.formats import ceil_div
from tilewright.placement.memory import PREFILL_CHUNK, Load, Share
from tilewright.placement.topology import Link, Rating

BANDWIDTH_REACHED = 0.75
COMPUTE_REACHED = 0.55
LAYER_SECONDS = 20e-6
"""Launching a layer's kernels."""


def experts_touched(experts: int, active: int, tokens: int) -> float:
    """The expected fraction of the experts that some token of a step is routed to."""
    return 1 - (1 - active / experts) ** tokens


@dataclass(frozen=True)
class Pipeline:
    """One replica: the stages' loads and devices, the links between stages, and the link to the other replicas."""

    share: Share
    stages: Counter[tuple[Load, Rating]]
    hops: Counter[Link]
    across: Link
    replicas: int = 1

    @classmethod
    def of(
        cls,
        share: Share,
        cuts: Sequence[int],
        ratings: Sequence[Rating],
        hops: Counter[Link],
        across: Link,
        replicas: int,
    ) -> Pipeline:
        return cls(share, Counter(zip(map(share.stage, cuts, cuts[1:]), ratings, strict=True)), hops, across, replicas)

    def _stage(self, load: Load, rating: Rating, sequences: int, new: int, context: int, passes: int) -> float:
        """Seconds to run `new` tokens of each sequence, which attend to `context` tokens on average."""
        share, model, tokens = self.share, self.share.model, sequences * new
        attended = load.layers * context - load.windowed_layers * max(0, context - model.window)
        heads = sequences if passes == 1 and model.generates else tokens
        work = tokens * (load.work + attended * model.attention_width / share.tensor) + heads * load.head_work
        read = float(load.read + sequences * share.kv_bytes(load, context))
        stream = tokens * model.hidden * share.value_bytes
        talk = 2 * load.layers * rating.link.all_reduce(stream, share.tensor) if share.tensor > 1 else 0.0
        if load.expert_layers:
            touched = experts_touched(
                model.experts, model.active_experts, tokens * ceil_div(share.expert, share.tensor)
            )
            # A step waits for the busiest device, which reads at least one expert.
            read += load.expert_bytes * max(touched, share.expert / model.experts)
            if share.expert > share.tensor:
                routed = stream * model.active_experts / share.tensor
                talk += 2 * load.expert_layers * self.across.all_to_all(routed, share.expert)
        roofline = max(read / (rating.bandwidth * BANDWIDTH_REACHED), 2 * work / (rating.flops * COMPUTE_REACHED))
        return passes * (roofline + load.layers * LAYER_SECONDS) + min(passes, 3) * talk

    def _trip(self, sequences: int, new: int, context: int, passes: int = 1) -> tuple[float, float]:
        """Seconds through all the stages, and those of the slowest."""
        stream = sequences * new * self.share.model.hidden * self.share.value_bytes
        through, slowest = sum(count * link.send(stream) for link, count in self.hops.items()), 0.0
        for (load, rating), count in self.stages.items():
            seconds = self._stage(load, rating, sequences, new, context, passes)
            through, slowest = through + count * seconds, max(slowest, seconds)
        return through, slowest

    def decode_seconds(self, sequences: int, context: int) -> float:
        """For one more token of every sequence. Cutting the batch keeps all stages busy, but rereads the weights."""
        times = []
        for parts in {1, min(self.stages.total(), sequences)}:
            through, slowest = self._trip(ceil_div(sequences, parts), 1, context)
            times.append(max(through, parts * slowest))
        return min(times)

    def prefill_seconds(self, sequences: int, context: int) -> float:
        """For prompts that fill the context. Prompts overlap in the pipeline; the chunks of one prompt do not."""
        chunks = ceil_div(context, PREFILL_CHUNK)
        together = max(1, min(sequences, PREFILL_CHUNK // context))
        attended = ceil_div(context, 2) if self.share.model.generates else context
        through, slowest = self._trip(together, ceil_div(context, chunks), attended)
        return chunks * (through + (ceil_div(sequences, together) - 1) * slowest)

    def training_seconds(self, sequences: int, context: int) -> float:
        """For a step: forward, forward again, and a backward pass that is half as long if the weights are frozen."""
        passes = 3 if self.share.workload.train == "lora" else 4
        parts = sequences if self.hops else 1
        through, slowest = self._trip(sequences // parts, context, ceil_div(context, 2), passes)
        gradients = self.share.shards * max(load.gradients for load, _ in self.stages)
        exchange = self.across.all_reduce(gradients, self.replicas) * (1.5 if self.share.shards > 1 else 1)
        return through + (parts - 1) * slowest + exchange
