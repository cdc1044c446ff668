"""The decoder as a graph. One call takes any tokens of any sequences, and gives the logits after those that are wanted.

The cache is a row of slots, in which each sequence has a run. A token's keys and values go to its slot, and its span
says which slots it attends to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.graph import composites, nodes
from tilewright.graph.build import argument, concat, dense, iota, matmul, narrow, permute, ranking, reduce, scatter
from tilewright.graph.indexing import take, take_along
from tilewright.graph.nodes import Graph, Node, apply, cast, originating, reshape
from tilewright.ir.expr import Var
from tilewright.ir.sizes import product
from tilewright.llm.architecture import Architecture, Layer, Rotary
from tilewright.llm.weights import Weight, frequencies_name

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: x * apply("sigmoid", x),
    "relu": lambda x: apply("max", x, 0),
    "gelu": composites.gelu,
    "gelu_tanh": lambda x: composites.gelu(x, "tanh"),
}


class _Decoder:
    def __init__(self, model: Architecture, weights: Sequence[Weight], slots: int, cache_dtype: str) -> None:
        self.model, self.slots, self.cache_dtype = model, slots, cache_dtype
        count, wanted = Var("tokens", is_size=True), Var("wanted", is_size=True)
        shapes = (count,), (count,), (count,), (count, 2), (count, 2), (wanted,)
        self.inputs = [argument(shape, "int64") for shape in shapes]
        self.tokens, self.positions, self.places, *self.spans, self.wanted = self.inputs
        self.members: dict[str, tuple[Node, int, int]] = {}
        self.products: dict[tuple[Node, Node], Node] = {}
        self.turns: dict[Rotary, tuple[Node, Node]] = {}
        self.updates: list[tuple[nodes.State, Node]] = []
        self.parameters = [self.parameter(weight) for weight in weights]

    def parameter(self, weight: Weight) -> nodes.Input:
        node: Node
        node = given = argument(weight.shape)
        if weight.stored:
            node = nodes.Packed(weight.shape[::-1], "float32", (permute(given, (1, 0)),), weight.stored)
        self.members |= {name: (node, *rows) for name, rows in weight.members.items()}
        return given

    def optional(self, name: str) -> Node | None:
        return self.members[name][0] if name in self.members else None

    def embedding(self, stem: str, indices: Node) -> Node:
        table = self.members[f"{stem}.weight"][0]
        return nodes.PackedRows((*indices.shape, table.shape[0]), "float32", (table, indices))

    def linear(self, x: Node, stem: str) -> Node:
        weight, first, count = self.members[f"{stem}.weight"]
        if (x, weight) not in self.products:
            # With nothing fused into it, one kernel serves every product of a type, and compiling takes less time.
            self.products[x, weight] = dense(matmul(x, weight))
        return composites.affine(narrow(self.products[x, weight], 1, first, count), None, self.optional(f"{stem}.bias"))

    def norm(self, x: Node, stem: str) -> Node:
        weight = self.optional(f"{stem}.weight")
        if self.model.is_gpt2:
            return composites.layer_norm(x, 1, weight, self.optional(f"{stem}.bias"), self.model.eps)[0]
        return composites.rms_norm(x, weight, self.model.eps)

    def rotated(self, x: Node, rotary: Rotary) -> Node:
        if rotary not in self.turns:
            frequencies = self.members[frequencies_name(self.model, rotary)][0]
            angles = cast(reshape(self.positions, (x.shape[0], 1, 1)), "float32") * frequencies
            cos, sin = (dense(apply(op, angles) * rotary.gain) for op in ("cos", "sin"))
            self.turns[rotary] = cos, sin
        (cos, sin), half = self.turns[rotary], self.model.head_dim // 2
        a, b = narrow(x, 2, 0, half), narrow(x, 2, half, half)
        return concat([a * cos - b * sin, b * cos + a * sin], 2)

    def cached(self, new: Node) -> Node:
        state = nodes.State((self.model.kv_heads, self.slots, self.model.head_dim), self.cache_dtype, ())
        self.updates.append(
            (state, written := scatter(state, 1, self.places, permute(cast(new, state.dtype), (1, 0, 2))))
        )
        return reshape(written, (1, *state.shape))

    def attention(self, x: Node, at: str, layer: Layer) -> Node:
        model, count, dim = self.model, x.shape[0], self.model.head_dim
        if model.is_gpt2:
            joined = self.linear(x, f"{at}attn_qkv")
            parts = [narrow(joined, 1, number * model.heads * dim, model.heads * dim) for number in range(3)]
        else:
            parts = [self.linear(x, f"{at}attn_{role}") for role in "qkv"]
        q, k, v = (reshape(part, (count, part.shape[1] // dim, dim)) for part in parts)
        if model.norms_heads:
            q, k = dense(self.norm(q, f"{at}attn_q_norm")), dense(self.norm(k, f"{at}attn_k_norm"))
        if layer.rotates:
            q, k = (self.rotated(each, model.rotary[layer.is_windowed]) for each in (q, k))
        q = reshape(permute(q, (1, 0, 2)), (1, model.heads, count, dim))
        operands, group = (
            (q, self.cached(k), self.cached(v), self.spans[layer.is_windowed]),
            model.heads // model.kv_heads,
        )
        mixed = nodes.Attention(
            q.shape, q.dtype, operands, dim, dim, group, False, layer.scale, True, order=(0, 2, 1, 3)
        )
        return self.linear(reshape(permute(mixed, (0, 2, 1, 3)), (count, model.heads * dim)), f"{at}attn_output")

    def feed_forward(self, x: Node, at: str) -> Node:
        activation, up = _ACTIVATIONS[self.model.activation], self.linear(x, f"{at}ffn_up")
        inner = activation(up) if self.model.is_gpt2 else activation(self.linear(x, f"{at}ffn_gate")) * up
        return self.linear(inner, f"{at}ffn_down")

    def mixture(self, x: Node, at: str, layer: Layer) -> Node:
        model, count, active = self.model, x.shape[0], self.model.active_experts
        shares = dense(composites.softmax(self.linear(x, f"{at}ffn_gate_inp"), [1]))
        chosen, pairs = ranking(shares, 1, active, largest=True), product([count, active])
        shares = take_along(shares, 1, chosen)
        if model.normalises_experts:
            shares = shares / reduce("add", shares, [1])

        # The pairs of a token and an expert go in the order of the experts, so that each is fetched from memory once.
        order = reshape(ranking(reshape(chosen, (1, pairs)), 1, pairs, largest=False), (pairs,))
        experts, places = dense(take(reshape(chosen, (pairs,)), 0, order)), scatter(order, 0, order, iota(pairs))

        def routed(rows: Node, role: str, width: int) -> Node:
            stack, _, total = self.members[f"{at}ffn_{role}_exps.weight"]
            whole = nodes.RoutedMatmul((pairs, total // model.experts), "float32", (rows, stack, experts))
            return narrow(whole, 1, 0, width)

        rows = dense(take(x, 0, apply("floordiv", order, active)))
        inner = _ACTIVATIONS[model.activation](routed(rows, "gate", layer.width)) * routed(rows, "up", layer.width)
        each = take(routed(inner, "down", model.hidden), 0, reshape(places, (count, active)))
        return reshape(reduce("add", each * reshape(dense(shares), (count, active, 1)), [1]), x.shape)

    def logits(self) -> Node:
        model, x = self.model, self.embedding("token_embd", self.tokens)
        x = x * model.hidden**0.5 if model.is_gemma else x
        x = x + self.embedding("position_embd", self.positions) if model.positions else x
        for number, layer in enumerate(model.layers):
            with originating(f"layer {number}"):
                at = f"blk.{number}."
                change = self.attention(self.norm(x, f"{at}attn_norm"), at, layer)
                x = x + (self.norm(change, f"{at}post_attention_norm") if model.is_gemma else change)
                normed = self.norm(x, f"{at}ffn_norm")
                change = self.mixture(normed, at, layer) if layer.has_experts else self.feed_forward(normed, at)
                x = x + (self.norm(change, f"{at}post_ffw_norm") if model.is_gemma else change)
        last = self.norm(dense(take(x, 0, self.wanted)), "output_norm")
        logits = self.linear(last, "token_embd" if model.is_tied else "output")
        return apply("tanh", logits / model.logit_cap) * model.logit_cap if model.logit_cap else logits


def decoder_graph(model: Architecture, weights: Sequence[Weight], slots: int, cache_dtype: str) -> Graph:
    """Its inputs are those of a call, and then the weights."""
    decoder = _Decoder(model, weights, slots, cache_dtype)
    logits = decoder.logits()
    return Graph((*decoder.inputs, *decoder.parameters), (logits,), tuple(decoder.updates))
