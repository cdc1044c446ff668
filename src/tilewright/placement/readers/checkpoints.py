"""Models from the tensors that files hold: checked against a configuration, or read without one."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from tilewright.placement.errors import ModelError
from tilewright.placement.formats import BF16, FP16, Format, find_format
from tilewright.placement.model import MAX_LAYERS, Layer, Model, Tensor, usual_model
from tilewright.placement.readers.architectures import FAMILIES
from tilewright.placement.readers.safetensors import Headers, Stored
from tilewright.placement.readers.settings import Settings

_NOT_PARAMETERS = re.compile(
    r"\.attn\.(bias|masked_bias)$|inv_freq$|position_ids$|^rope_(freqs|factors)|e_score_correction_bias$|exp_probs_b"
    r"|\.(qzeros|scales|g_idx|weight_scale|weight_scale_inv|input_scale|weight_shape|weight_zero_point|SCB)$|\.weight\."
)
_LAYER = re.compile(r"((?:[\w.]+?\.)??(?:layers|layer|h|blk|blocks))\.(\d{1,6})\.(.+)")
_WORDS = re.compile(r"(embed_tokens|wte|word_embeddings|token_embd|tok_embeddings)\.weight$")
_BY_OUTPUTS = re.compile(r"(attn_(q|k|v|qkv|q_b|kv_b|k_b|v_b)|ffn_(up|gate)(_exps|_shexp)?)\.")
_BY_INPUTS = re.compile(r"(attn_output|ffn_down(_exps|_shexp)?)\.weight")
_GGUF_FAMILIES = ("gpt2", "bert", "llama", "qwen2", "qwen3", "qwen3moe", "gemma2", "phi3", "deepseek2")


def _parameters(headers: Headers) -> dict[str, Stored]:
    return {name: each for name, each in headers.tensors.items() if each.bytes and not _NOT_PARAMETERS.search(name)}


def _is_packed(tensors: dict[str, Stored]) -> bool:
    return any(name.endswith(("qweight", "weight_packed")) or each.dtype == "U8" for name, each in tensors.items())


def unknown_architecture(source: str, name: str, headers: Headers | None) -> ModelError:
    message = f"{source} has the unknown architecture {name!r:.80}; the known ones are {', '.join(FAMILIES)}"
    tensors = _parameters(headers) if headers else {}
    count = sum(math.prod(each.shape) for each in tensors.values())
    if not count or _is_packed(tensors):
        return ModelError(message, hint="Give its parameter count, such as 7B, to plan with an assumed shape.")
    hint = f"Its weights hold {count:,} parameters. `tilewright plan {count}` plans for them with an assumed shape."
    return ModelError(message, hint=hint)


def _commonest(tensors: dict[str, Stored]) -> list[str]:
    values = Counter[str]()
    for each in tensors.values():
        values[each.dtype] += math.prod(each.shape)
    return [dtype for dtype, _ in values.most_common()]


def stored_floats(headers: Headers) -> Format:
    formats = (find_format(dtype) for dtype in _commonest(_parameters(headers)))
    return next((found for found in formats if found and found.is_float), BF16)


def reconcile(model: Model, headers: Headers) -> Model:
    """Check a model against its files, and take from them the bytes of quantised tensors."""
    prefix = model.base_prefix
    stored = {name.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias"): each
              for name, each in headers.tensors.items()}  # fmt: skip
    module_bytes = Counter[str]()
    for name, each in stored.items() if model.quantized else ():
        if not name.endswith(".bias"):
            module_bytes[name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]] += each.bytes
    absent = []

    def checked(tensor: Tensor, scope: str = "") -> Tensor:
        name = (scope + tensor.name).removeprefix(prefix).replace("{expert}", "0")
        packed = model.quantized and tensor.role != "other"
        if size := module_bytes[name.removesuffix(".weight")] if packed else 0:
            return replace(tensor, stored_bytes=size)
        if name not in stored:
            absent.append(name)
        elif stored[name].shape != tensor.shape and not model.quantized:
            found, expected = list(stored[name].shape), list(tensor.shape)
            raise ModelError(f"{model.name}: {name} has the shape {found}, but config.json implies {expected}")
        return tensor

    shared: dict[object, Layer] = {}
    layers = []
    for index, layer in enumerate(model.layers):
        tensors = tuple(checked(tensor, f"{model.layer_prefix}.{index}.") for tensor in layer.tensors)
        layers.append(shared.setdefault((layer, tensors), replace(layer, tensors=tensors)))
    before, after = tuple(map(checked, model.before)), tuple(map(checked, model.after))
    notes = model.notes + headers.notes
    if absent:
        notes += (f"The weights lack {len(absent)} tensors, such as {absent[0]}. The plan follows config.json.",)
    beyond = f"{model.layer_prefix.removeprefix(prefix)}.{len(layers)}."
    # DeepSeek-V3 stores a module for speculative decoding after its last layer.
    if model.architecture != "deepseek_v3" and any(name.startswith(beyond) for name in stored):
        notes += (f"The weights hold more layers than the {len(layers)} of config.json, which the plan follows.",)
    quantized = model.quantized
    if quantized and not quantized.bits and not absent:
        quantized = replace(quantized, bits=8)  # Every matrix has its stored size, so the layout need not be known.
    return replace(
        model,
        layers=tuple(layers),
        before=before,
        after=after,
        tied=model.tied and (model.tied[0], before[0]),
        bare_names=not any(name.startswith(prefix) for name in headers.tensors),
        quantized=quantized,
        notes=notes,
    )


def _layer_tensor(name: str, stored: Stored) -> Tensor:
    experts = stored.shape[0] if "_exps." in name and len(stored.shape) == 3 else 0
    shape = stored.shape[1:] if experts else stored.shape
    is_matrix = len(shape) > 1 and not name.endswith(("gate_inp.weight", ".gate.weight"))
    axis = None if not shape else 0 if _BY_OUTPUTS.match(name) else len(shape) - 1 if _BY_INPUTS.match(name) else None
    return Tensor(
        name,
        shape,
        "matrix" if is_matrix else "other",
        axis,
        shape[-1] if is_matrix else 0,
        kv_length=shape[0] if shape and name.startswith(("attn_k.", "attn_v.")) else 0,
        experts=experts,
        stored_bytes=stored.bytes // (experts or 1),
    )


def _skeleton(source: str, headers: Headers) -> Model | None:
    """The layers and the tensors around them, with no attention described yet; None if there are no layers."""
    tensors = _parameters(headers)
    inside: dict[int, list[Tensor]] = defaultdict(list)
    before: list[Tensor] = []
    prefixes, after, words = set(), [], None
    for name, each in tensors.items():
        if found := _LAYER.fullmatch(name):
            prefixes.add(found[1])
            inside[int(found[2])].append(_layer_tensor(found[3], each))
            continue
        tensor = Tensor(name, each.shape, stored_bytes=each.bytes)
        if len(each.shape) == 2 and _WORDS.search(name):
            before.insert(0, words := replace(tensor, role="table", axis=0, inputs=each.shape[1]))
        elif len(each.shape) == 2 and name in ("lm_head.weight", "output.weight"):
            after.append(replace(tensor, role="head", axis=0, inputs=each.shape[1]))
        elif re.search(r"emb|wpe|token_types", name):
            before.append(replace(tensor, role="table"))
        else:
            after.append(tensor)
    if words is None or len(prefixes) != 1 or sorted(inside) != list(range(len(inside))) or len(inside) > MAX_LAYERS:
        return None
    shared: dict[tuple[Tensor, ...], Layer] = {}
    layers = tuple(shared.setdefault(key := tuple(inside[index]), Layer(key)) for index in range(len(inside)))
    dtype = _commonest(tensors)[0]
    known = find_format(dtype)
    return Model(
        source,
        "unstated",
        layers,
        words.shape[1],
        0,
        1,
        2 * words.shape[1],
        tuple(before),
        tuple(after),
        None if any(tensor.role == "head" for tensor in after) else ("lm_head.weight", words),
        prefixes.pop(),
        floats=stored_floats(headers),
        quantized=None if known and known.is_float else known or Format(dtype.lower(), 8),
        origin="tensors",
        notes=headers.notes,
    )


def _cached_values(layer: Layer, hidden: int) -> int | None:
    """What a layer's attention caches for a token, judging by the shapes of its projections."""
    shapes = {tensor.name.removesuffix(".weight"): tensor.shape for tensor in layer.tensors if len(tensor.shape) == 2}
    match shapes:
        case {"self_attn.k_proj": (keys, _), "self_attn.v_proj": (values, _)}:
            return keys + values
        case {"self_attn.qkv_proj": (fused, _), "self_attn.o_proj": (_, queries)} if fused > queries:
            return fused - queries
        case {"self_attn.kv_a_proj_with_mqa": (latent, _)}:
            return latent
        case {"attn.c_attn": (_, fused)} if fused > hidden:
            return fused - hidden
        case {"attention.self.key": _}:
            return 0
    return None


def from_safetensors(source: str, headers: Headers) -> Model:
    """A model from weights that have no config.json beside them."""
    tensors = _parameters(headers)
    if not tensors:
        raise ModelError(f"{source} holds no weights")
    if _is_packed(tensors):
        raise ModelError(f"{source} holds packed weights, which cannot be counted without their config.json")
    model = _skeleton(source, headers)
    cached = {layer: _cached_values(layer, model.hidden) for layer in model.layer_counts} if model else {}
    if model is None or None in cached.values():
        model = usual_model(sum(math.prod(each.shape) for each in tensors.values()), source)
        note = "The architecture is unknown: there is no config.json, and the tensors' names are not familiar."
        return replace(model, floats=stored_floats(headers), notes=(note, *model.notes, *headers.notes))
    layers = {layer: replace(layer, kv_values=values or 0) for layer, values in cached.items()}
    note = (
        "There is no config.json, so sizes come from the tensors' shapes. Heads, sliding windows and active experts "
        "are unknown: the plan uses no tensor parallelism, and counts a full cache and every expert."
    )
    return replace(model, layers=tuple(layers[layer] for layer in model.layers), notes=(note, *model.notes))


def from_gguf(source: str, metadata: dict[str, Any], headers: Headers) -> Model:
    family = str(metadata.get("general.architecture"))
    if family not in _GGUF_FAMILIES:
        raise unknown_architecture(source, family, headers)
    settings = Settings(source, {key.removeprefix(f"{family}."): value for key, value in metadata.items()})
    model, count = _skeleton(source, headers), settings.number("block_count", most=MAX_LAYERS)
    if model is None or len(model.layers) != count:
        raise ModelError(f"{source} does not hold the embedding and the {count} layers that its metadata promises")
    heads = settings.number("attention.head_count")
    kv_heads = settings.number("attention.head_count_kv", heads)
    keys = settings.number("attention.key_length", max(1, model.hidden // heads))
    values = settings.number("attention.value_length", keys)
    cached = 0 if family == "bert" else kv_heads * (keys + values)
    if family == "deepseek2":
        kv_heads, cached = 1, settings.number("attention.kv_lora_rank") + settings.number("rope.dimension_count")
    # Of these families, llama.cpp trims the cache to the window only in every other layer of Gemma-2.
    window = settings.number("attention.sliding_window", 4096) if family == "gemma2" else 0
    layers = {
        (each, slides): Layer(each.tensors, cached, slides) for each in model.layer_counts for slides in (False, True)
    }
    return replace(
        model,
        architecture=family,
        layers=tuple(layers[layer, bool(window) and index % 2 == 0] for index, layer in enumerate(model.layers)),
        heads=heads,
        kv_heads=kv_heads,
        attention_width=heads * (keys + values),
        tied=("output.weight", model.tied[1]) if model.tied and family != "bert" else None,
        window=window,
        active_experts=settings.number("expert_used_count", most=model.experts) if model.experts else 0,
        max_context=settings.number("context_length", 0) or None,
        floats=FP16 if model.quantized else model.floats,
    )
