"""The planner's counts, names and exports against the models themselves."""

import re

import pytest
from placement.model_facts import MODELS, decoder

import tilewright as tw
from tilewright.placement import PlanError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")


def tiny(family, name, **more):
    return (
        decoder(family, 4, 32, 48, 4, 2, 101, 64, architectures=[name], pad_token_id=0, bos_token_id=1, eos_token_id=2)
        | more
    )


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = EXPERTS | {
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 4,
}
LATENT |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
GPT2 = {"model_type": "gpt2", "n_layer": 4, "n_embd": 32, "n_head": 4, "vocab_size": 101, "torch_dtype": "bfloat16"}
CONFIGS = [
    GPT2 | {"architectures": ["GPT2LMHeadModel"]},
    GPT2 | {"architectures": ["GPT2Model"], "n_inner": 40},
    *(tiny("bert", f"Bert{x}") for x in ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification",
                                         "ForTokenClassification", "ForQuestionAnswering")),
    tiny("bert", "BertForMaskedLM", tie_word_embeddings=False),
    tiny("llama", "LlamaForCausalLM", attention_bias=True, mlp_bias=True, head_dim=16),
    tiny("llama", "LlamaForSequenceClassification"),
    tiny("mistral", "MistralForCausalLM", sliding_window=8),
    tiny("mixtral", "MixtralForCausalLM", num_local_experts=4, num_experts_per_tok=2),
    tiny("qwen2", "Qwen2ForCausalLM", use_sliding_window=True, sliding_window=8, max_window_layers=3),
    tiny("qwen3", "Qwen3ForCausalLM", tie_word_embeddings=True),
    tiny("qwen3", "Qwen3Model", attention_bias=True, head_dim=8),
    tiny("qwen3_moe", "Qwen3MoeForCausalLM", **EXPERTS, num_experts=4, decoder_sparse_step=2, mlp_only_layers=[3]),
    tiny("gemma2", "Gemma2ForCausalLM", sliding_window=8, head_dim=16),
    tiny("phi3", "Phi3ForCausalLM"),
    tiny("deepseek_v3", "DeepseekV3ForCausalLM", **LATENT, q_lora_rank=20, n_shared_experts=2),
    tiny("deepseek_v3", "DeepseekV3ForCausalLM", **LATENT, q_lora_rank=None, attention_bias=True),
]  # fmt: skip


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


def cache_layers(model, batch, context):
    with torch.no_grad():
        return model(torch.ones(batch, context, dtype=torch.long), use_cache=True).past_key_values.layers


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["architectures"][0])
def test_each_architecture(config, tmp_path):
    from safetensors import safe_open

    settings = transformers.AutoConfig.for_model(**config)
    model = getattr(transformers, config["architectures"][0])(settings).to(torch.bfloat16).eval()
    model.save_pretrained(tmp_path)
    for source in (config, tmp_path):
        plan = tw.plan(source, "2xh100", context=20, batch=3, tensor_parallel=1, pipeline_parallel=2)
        assert (plan.parameters, plan.weight_bytes, plan.notes) == (model.num_parameters(), weight_bytes(model), ())
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        for name in (name for name in file.keys() if "e_score" not in name):  # noqa: SIM118
            assert list(plan.tensor(name).shape) == file.get_slice(name).get_shape()
    accelerate.utils.check_device_map(model, plan.device_map())
    assert plan.device_map().keys() <= dict(model.named_modules()).keys()
    if config["model_type"] not in ("bert", "deepseek_v3") and "Classification" not in config["architectures"][0]:
        # Between steps a sliding layer keeps one token fewer than its window.
        layers = cache_layers(model, 3, 20)
        tokens = [layer.keys.shape[2] + layer.is_sliding for layer in layers]
        assert plan.kv_bytes == sum(2 * layer.keys[:, :, 0].nbytes * n for layer, n in zip(layers, tokens, strict=True))


@pytest.mark.parametrize("name", ["mistral-7b", "phi-3-mini", "qwen3-30b-a3b"])
def test_full_size_counts(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**MODELS[name]))
    assert tw.plan(MODELS[name], "h100").parameters == model.num_parameters()


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def published(request):
    from huggingface_hub import snapshot_download

    try:
        return request.param, snapshot_download(request.param, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"Hugging Face cannot be reached: {type(error).__name__}")


def test_published_models_take_the_predicted_bytes(published):
    name, folder = published
    plans = [tw.plan(source, "2xcpu:8GiB", context=16, batch=2, pipeline_parallel=2) for source in (name, folder)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=plans[0].device_map())
    cache = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache_layers(model, 2, 16))
    for plan in plans:
        assert (plan.weight_bytes, plan.kv_bytes) == (weight_bytes(model), cache)
        assert sum(each.kv_bytes for each in plan.devices) == cache
    on_cards = tw.plan(folder, "2xh100", pipeline_parallel=2).device_map()
    accelerate.utils.check_device_map(model, on_cards)
    assert set(on_cards.values()) == {0, 1}


def test_accelerate_runs_a_split_model(tmp_path):
    """The second device is stood in for by the disk, the only other place that a machine without a GPU has."""
    config = CONFIGS[0]
    model = transformers.GPT2LMHeadModel(transformers.AutoConfig.for_model(**config)).float().eval()
    tokens = torch.arange(9)[None]
    expected = model(tokens).logits
    mapping = tw.plan(config, "2xh100", pipeline_parallel=2).device_map()
    places = {name: ["cpu", "disk"][device] for name, device in mapping.items()}
    assert torch.equal(accelerate.dispatch_model(model, places, offload_dir=tmp_path)(tokens).logits, expected)


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_partition_specs_fit_the_checkpoint_and_the_budget(published, degree):
    from safetensors import safe_open

    try:
        plan = tw.plan(published[1], f"{degree}xcpu:8GiB", tensor_parallel=degree)
    except PlanError:
        assert "SmolLM2" in published[0] and degree != 3  # It has 9 heads.
        return
    held, specs = 0, plan.partition_specs()
    with safe_open(f"{published[1]}/model.safetensors", "pt") as file:
        for name in (name for name in file.keys() if not re.search(r"\.attn\.bias$", name)):  # noqa: SIM118
            part = file.get_tensor(name)
            for axis, split in enumerate(specs[name]):
                assert not split or part.shape[axis] % degree == 0
                part = part.chunk(degree, axis)[0] if split else part
            held += part.nbytes
    assert held == plan.devices[0].weight_bytes


def test_gpt2_specs_follow_conv1d():
    plan = tw.plan(MODELS["gpt2"], "4xcpu:8GiB", tensor_parallel=2)
    names = ["attn.c_attn.weight", "attn.c_attn.bias", "attn.c_proj.weight", "attn.c_proj.bias", "mlp.c_fc.weight"]
    specs = [(None, "tensor"), ("tensor",), ("tensor", None), (None,), (None, "tensor")]
    assert [plan.tensor(f"h.3.{name}").spec for name in names] == specs
    assert plan.tensor("transformer.h.0.attn.c_attn.weight").sections == (768, 768, 768)
    assert plan.tensor("wte.weight").spec == (None, "tensor")
    assert plan.tensor("lm_head.weight").tied_to == "transformer.wte.weight"
    assert plan.mesh_shape == {"data": 2, "pipeline": 1, "tensor": 2}
