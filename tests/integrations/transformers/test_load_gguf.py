"""`load_gguf`: the model."""

import numpy
import pytest
import torch
from gguf_models import EXPERTS, HEAD_SIZE, HEADS, INNER, WIDTH, WORDS, gguf, write

import portakern as pk
from portakern.integrations import transformers as hf
from portakern.nn import gguf_files

transformers = pytest.importorskip("transformers")

IDS = torch.arange(24)[None] * 37 % WORDS  # so many rows that no activation is rounded
MIXTURE = {"expert_count": EXPERTS, "expert_used_count": 2}
SQUARE = {"attention.key_length": None, "attention.value_length": None}  # as in files older than those keys
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 4096}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
WINDOW = {"attention.sliding_window": 5}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
LLAMA3_FACTORS = numpy.array([1] * 11 + [1.96245, 4.681483] + [8] * 3, numpy.float32)
QKV = ("attn_q", "attn_k", "attn_v")

MODELS = {
    "llama": {"keys": {"rope.freq_base": 500.0, "rope.dimension_count": HEAD_SIZE}, "tied": False},
    "llama with biases": {"biases": (*QKV, "ffn_down")},
    "llama 3.1": {"tensors": {"rope_freqs.weight": LLAMA3_FACTORS}},
    "llama with other factors": {"tensors": {"rope_freqs.weight": numpy.arange(1, 17, dtype=numpy.float32)}},
    "llama with an old linear scale": {"keys": {"rope.scale_linear": 4.0}},
    "llama with a factor that is off": {"keys": LINEAR | {"rope.scaling.type": "none"}},
    "mixtral": {"keys": MIXTURE},
    "qwen2": {"architecture": "qwen2", "keys": SQUARE | YARN | {"use_parallel_residual": True}, "biases": QKV},
    "qwen3": {"architecture": "qwen3", "keys": {"rope.freq_base": 1e6}},
    "qwen3moe": {
        "architecture": "qwen3moe",
        "keys": MIXTURE | {"feed_forward_length": 32, "expert_feed_forward_length": INNER},
        "tied": False,
    },
    "gemma2": {"architecture": "gemma2", "keys": WINDOW | CAPS},
    "gemma3": {"architecture": "gemma3", "keys": WINDOW | LINEAR | {"block_count": 6, "rope.freq_base": 1e6}},
    "gemma3 with a pattern": {
        "architecture": "gemma3",
        "keys": WINDOW | {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0},
    },
    "gemma3 with no window": {"architecture": "gemma3", "keys": LINEAR | {"final_logit_softcapping": 3.0}},
}
# The last token's first logits from llama.cpp b9222, with the same weights in F32 and an fp32 cache.
LLAMA_CPP = {
    "llama": [-0.80153, -2.00815, 1.17908, -0.42807],
    "llama with biases": [-0.38346, -0.32695, 2.87434, -2.09742],
    "llama 3.1": [-1.56984, -0.90247, 1.56627, -2.64416],
    "llama with other factors": [-1.92931, 0.10631, 1.42801, -1.1045],
    "llama with an old linear scale": [-1.66373, -0.03992, 2.37034, -1.38305],
    "llama with a factor that is off": [-1.56892, -0.89589, 1.56238, -2.64106],
    "mixtral": [1.21742, 0.42426, -0.08206, -2.96625],
    "qwen2": [2.57178, 1.91627, 0.65047, -2.30341],
    "qwen3": [-0.46851, -0.48258, 2.07316, 0.40372],
    "qwen3moe": [-0.3504, 0.51779, -0.35627, -1.82525],
    "gemma2": [0.99475, 1.41937, 1.49372, 1.02643],
    "gemma3": [0.06764, 0.64114, 2.22027, 0.65438],
    "gemma3 with a pattern": [1.26547, 1.25993, 1.45933, 1.15698],
    "gemma3 with no window": [0.48341, 0.8181, 1.26273, 1.59136],
}


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits[0].cpu()


def nbytes(model):
    tensors = [*model.parameters(), *model.buffers()]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def assert_as_llama_cpp(model, name):
    """llama.cpp looks Gemma's GELU up in an fp16 table, in each layer."""
    tolerance = 3e-4 * model.config.num_hidden_layers if "gemma" in name else 2e-5
    assert logits(model)[-1, :4].tolist() == pytest.approx(LLAMA_CPP[name], abs=tolerance)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_llama_cpps(name, path):
    model, tokenizer = hf.load_gguf(write(path, **MODELS[name]))
    assert tokenizer is None and not model.training and model.config._attn_implementation == "portakern"
    assert nbytes(model) <= 1.05 * path.stat().st_size
    if "gemma" in name and name != "gemma2":  # each window and cap would be one more kernel to compile
        model.set_attn_implementation("eager")
    assert_as_llama_cpp(model, name)


@pytest.mark.parametrize(("architecture", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_its_queries_by_its_width(architecture, layers, path):
    """llama.cpp knows that size by its number of layers."""
    from portakern.integrations.transformers import gguf_config

    file = gguf_files.contents(write(path, architecture, {"block_count": 6}))
    file.metadata[f"{architecture}.block_count"] = layers
    assert gguf_config.config_of(file).query_pre_attn_scalar == WIDTH // HEADS != HEAD_SIZE


def test_each_tensor_keeps_its_type_and_a_tied_one_is_held_once(path):
    model, _ = hf.load_gguf(write(path, kinds={"attn_v": "Q5_1", "ffn_up": "F32", "token_embd": "Q4_0"}))
    layer, embedding = model.model.layers[1], model.get_input_embeddings()
    assert (layer.self_attn.v_proj.kind, layer.self_attn.k_proj.kind, embedding.kind) == ("Q5_1", "Q8_0", "Q4_0")
    assert type(layer.mlp.up_proj) is torch.nn.Linear
    model.tie_weights()
    assert model.lm_head.weight_values.data_ptr() == embedding.weight_values.data_ptr()


@pytest.mark.parametrize(("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16), ("F32", torch.float32)])
def test_a_float_file_stays_as_it_is(kind, dtype, path):
    model, _ = hf.load_gguf(write(path, kinds={"": kind}))
    stored = next(tensor for tensor in pk.read_gguf(path).tensors if tensor.name == "token_embd.weight")
    assert model.dtype == dtype and model.lm_head.weight is model.get_input_embeddings().weight
    assert model.lm_head.weight.detach().view(torch.uint8).numpy().tobytes() == stored.data.tobytes()
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("llama", {"": "F32"}), ("qwen3moe", {"": "F32"}), ("gemma3", {"token_embd": "F32"})],
)
def test_float_tensors_give_the_same_logits(name, kinds, path):
    model, _ = hf.load_gguf(write(path, **MODELS[name], kinds=kinds))
    model.set_attn_implementation("eager")
    assert_as_llama_cpp(model, name)


def test_a_split_file(path):
    write(path, **MODELS["llama"], split_max_tensors=8)
    assert_as_llama_cpp(hf.load_gguf(path.with_name("model-00002-of-00003.gguf"))[0], "llama")


def test_other_types_are_decoded_with_one_warning(path):
    blocks = numpy.random.default_rng(0).integers(60, size=(2, WIDTH, 32 * 66), dtype=numpy.uint8)
    tensors = {f"blk.{layer}.ffn_down.weight": (blocks[layer], "IQ2_XXS") for layer in (0, 1)}
    wide = numpy.zeros((8192, WIDTH), numpy.float16)
    tensors |= {f"blk.{layer}.ffn_{role}.weight": wide for layer in (0, 1) for role in ("gate", "up")}
    with pytest.warns(UserWarning, match=r"2 tensors of type IQ2_XXS .* 4\.00 MiB .* 0\.26 MiB in the file") as seen:
        model, _ = hf.load_gguf(write(path, keys={"feed_forward_length": 8192}, tensors=tensors), dtype=torch.float32)
    assert [each.filename for each in seen] == [__file__]
    truth = gguf.dequantize(blocks[1], gguf.GGMLQuantizationType.IQ2_XXS)
    assert torch.equal(model.model.layers[1].mlp.down_proj.weight, torch.from_numpy(truth))


def test_experts_of_mixed_types(path):
    options = MODELS["qwen3moe"]
    model, _ = hf.load_gguf(write(path, **options, kinds={"up_exps": "Q4_0"}))
    assert [layer.kind for layer in model.model.layers[0].mlp.experts.children() if hasattr(layer, "kind")] == [
        "Q8_0", "Q4_0", "Q8_0",
    ]  # fmt: skip
    with pytest.warns(UserWarning, match="4 tensors of type Q8_0 cannot stay packed"):
        model, _ = hf.load_gguf(write(path.with_name("other.gguf"), **options, kinds={"up_exps": "F32"}))
    assert_as_llama_cpp(model, "qwen3moe")


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("llama 3.1", None), ("mixtral", None), ("qwen3moe", None), ("gemma3", None), ("qwen2", {"token_embd": "F32"})],
)
def test_it_saves_and_loads(name, kinds, path, tmp_path):
    model, _ = hf.load_gguf(write(path, **MODELS[name], kinds=kinds))
    model.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", attn_implementation="eager")
    model.set_attn_implementation("eager")
    assert torch.equal(logits(again), logits(model)) and nbytes(again) <= 1.05 * path.stat().st_size


def test_an_adapter_trains(path):
    peft = pytest.importorskip("peft")
    pk.integrations.peft.register()
    model, _ = hf.load_gguf(write(path))
    model.set_attn_implementation("eager")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    adapted(IDS, labels=IDS).loss.backward()
    assert model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.grad.norm() > 0


ONES = numpy.ones(HEAD_SIZE // 2, numpy.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "granite"}, "architecture must be one of llama, .* got 'granite'"),
        ({"metadata": {"general.type": "adapter"}}, "got 'adapter'"),
        ({"metadata": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"keys": {"attention.causal": False}}, "llama.attention.causal = False"),
        ({"keys": {"attention.scale": 0.5, "logit_scale": 2.0}}, "llama.attention.scale = 0.5, llama.logit_scale"),
        ({"keys": WINDOW}, "llama.attention.sliding_window = 5"),
        ({"keys": YARN | {"rope.scaling.attn_factor": 2.0}}, "llama.rope.scaling.attn_factor"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "got 'longrope'"),
        ({"keys": {"rope.dimension_count": 16}}, "rope.dimension_count must be the head size"),
        ({"keys": {"attention.value_length": 16}}, "value_length must be the head size"),
        ({"keys": {"attention.head_count_kv": [2, 1]}}, "head_count_kv must be the same in every layer"),
        ({"keys": {"embedding_length": None}}, "lacks llama.embedding_length"),
        ({"keys": {"attention.head_count_kv": 4}}, r"blk.0.attn_k.weight must have shape \[128, 64\]"),
        ({"keys": LINEAR, "tensors": {"rope_freqs.weight": ONES}}, "rope_freqs.weight together with linear"),
        ({"architecture": "qwen3", "tensors": {"rope_freqs.weight": ONES}}, "rope_freqs.weight is not supported"),
        ({"tensors": {"blk.0.attn_q.scale": ONES}}, "not supported: blk.0.attn_q.scale"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks these tensors: blk.1.ffn_up.weight"),
        ({"tensors": {"output_norm.weight": numpy.ones(WIDTH, numpy.int32)}}, "output_norm.weight has type I32"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(options, message, path):
    with pytest.raises(ValueError, match=f"model.gguf cannot be loaded: .*{message}"):
        hf.load_gguf(write(path, **options))


@pytest.mark.parametrize("name", ["llama 3.1", "qwen3moe", "gemma3"])
def test_generation_on_a_gpu(name, path, gpu):
    write(path, **MODELS[name])
    model, _ = hf.load_gguf(path, device=gpu, dtype=torch.float32)
    assert_as_llama_cpp(model, name)
    exact = logits(model)
    model, _ = hf.load_gguf(path, device=gpu)
    assert model.dtype == torch.bfloat16
    assert (logits(model) - exact).norm(dim=-1).median() < 0.05 * exact.norm(dim=-1).median()
    assert model.generate(IDS.to(gpu), max_new_tokens=3).shape == (1, 27)


def test_loading_takes_little_more_than_the_file(path, gpu):
    blocks = numpy.random.default_rng(0).integers(60, size=(2**20, WIDTH // 32 * 18), dtype=numpy.uint8)
    size = write(path, tensors={"token_embd.weight": (blocks, "Q4_0")}).stat().st_size
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model, _ = hf.load_gguf(path, device=gpu)
    assert model.device == gpu and torch.cuda.memory_allocated() - before <= 1.05 * size
    assert torch.cuda.max_memory_allocated() - before <= 1.25 * size
