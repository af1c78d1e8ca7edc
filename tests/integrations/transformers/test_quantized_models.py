"""Transformers' models in int8: loading, saving, and what stays in floats."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from paths import DATA
from quantized import IDS, distance, int8_names, logits, reloaded, tiny

import portakern as pk
from portakern.integrations import transformers as hf

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

FORMAT_1 = DATA / "int8-format-1"  # saved by release 0.1.0, with its logits
WHISPER = {
    "encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64, "max_source_positions": 4, "max_target_positions": 8, "decoder_start_token_id": 0,
}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("llama", "AutoModelForCausalLM", {"tie_word_embeddings": True}),
        ("gpt2", "AutoModelForCausalLM", {}),  # Conv1D, and initialisation that reaches into its children
        ("nomic_bert", "AutoModel", {}),  # its checkpoints fuse q, k and v
        ("falcon", "AutoModelForCausalLM", {}),  # its own class of linear layer
        ("falcon_mamba", "AutoModelForCausalLM", {}),  # it reads and initialises its layers' weights itself
    ],
)
def test_every_way_in_and_out_gives_the_same_logits(kind, auto, settings, tmp_path):
    model = tiny(kind, auto, **settings)
    loaded = reloaded(model, tmp_path / "floats", quantization_config=hf.Int8Config())
    exact, truth = logits(model), logits(pk.quantize_model(model))
    assert 0 < distance(truth, exact) < 0.05
    for other in (loaded, reloaded(loaded, tmp_path / "a"), reloaded(model, tmp_path / "b"), copy.deepcopy(loaded)):
        assert int8_names(other) == int8_names(model)
        assert torch.equal(logits(other), truth)


def test_options_survive(tmp_path):
    options = {"rotate": False, "skip": ["lm_head", "o_proj"], "overrides": {"q_proj": "15bit", "*attn*": "row"}}
    loaded = reloaded(tiny(), tmp_path / "floats", quantization_config=hf.Int8Config(**options))
    again = pickle.loads(pickle.dumps(reloaded(loaded, tmp_path / "int8", config=loaded.config)))
    attention, mlp = again.model.layers[0].self_attn, again.model.layers[0].mlp
    assert [each.activations for each in (attention.q_proj, attention.k_proj, mlp.up_proj)] == ["15bit", "row", "block"]
    assert (type(attention.o_proj), mlp.up_proj.rotated) == (torch.nn.Linear, False)
    assert again.config.quantization_config == hf.Int8Config(**options)
    assert torch.equal(logits(again), logits(loaded))
    with pytest.raises(ValueError, match="activations must be"):
        hf.Int8Config("int4")


def test_another_process_refuses_until_it_registers(tmp_path):
    model = pk.quantize_model(tiny())
    model.save_pretrained(tmp_path)
    program = f"""
import sys, torch, portakern as pk
assert not {{"transformers", "peft"}} & sys.modules.keys()
from transformers import LlamaForCausalLM
try:
    LlamaForCausalLM.from_pretrained(sys.argv[1])
    sys.exit("it loaded")
except RuntimeError:
    pk.integrations.transformers.register()
torch.save(LlamaForCausalLM.from_pretrained(sys.argv[1])(torch.tensor({IDS.tolist()})).logits, sys.argv[1] + "/out")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert torch.equal(torch.load(tmp_path / "out"), logits(model))


def test_a_model_quantised_by_hand(tmp_path):
    model = tiny("gpt_neox")  # its checkpoints' names are not its own
    mlp = model.gpt_neox.layers[0].mlp
    mlp.dense_h_to_4h = pk.nn.Int8Linear(pk.quantize(mlp.dense_h_to_4h.weight, block=32), mlp.dense_h_to_4h.bias)
    model.set_output_embeddings(pk.nn.Int8Linear.from_linear(model.get_output_embeddings()))
    loaded = reloaded(model, tmp_path, quantization_config=hf.Int8Config())
    assert torch.equal(logits(loaded), logits(model))
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path)


def test_format_1_opens():
    truth = files.load_file(FORMAT_1 / "logits.safetensors")["logits"]
    built = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(FORMAT_1))
    state = files.load_file(FORMAT_1 / "model.safetensors")
    pk.quantize_model(built, skip=("lm_head", "up_proj"))
    built.load_state_dict({**state, "lm_head.weight": state["model.embed_tokens.weight"]})
    for model in (built, type(built).from_pretrained(FORMAT_1, quantization_config=hf.Int8Config())):
        torch.testing.assert_close(model(torch.tensor([[3, 1, 4, 1, 5]])).logits, truth)
        assert all(torch.equal(model.state_dict()[key], stored) for key, stored in state.items())


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("weight_scales", None, "q_proj: the checkpoint lacks its weight_scales"),
        ("weight_format", None, "q_proj: the checkpoint lacks its weight_format"),
        ("weight_format", lambda x: x + 2, "q_proj: this release reads int8 formats up to 2, got 3"),
        ("weight_values", lambda x: x[:8], "q_proj: weight.scales must have shape"),
    ],
)
def test_a_damaged_checkpoint_is_refused(key, damage, message, tmp_path):
    pk.quantize_model(tiny()).save_pretrained(tmp_path)
    state, key = files.load_file(tmp_path / "model.safetensors"), f"model.layers.0.self_attn.q_proj.{key}"
    stored = state.pop(key)
    files.save_file({**state, key: damage(stored)} if damage else state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)


def test_a_dtype_is_the_floats_alone(tmp_path):
    model = tiny("t5", "AutoModelForSeq2SeqLM", d_ff=64, num_decoder_layers=1)
    from_floats = reloaded(model, tmp_path / "floats", dtype=torch.float16, quantization_config=hf.Int8Config())
    from_int8 = reloaded(pk.quantize_model(model), tmp_path / "int8", dtype=torch.float16)
    for loaded in (from_floats, from_int8):
        dense = loaded.encoder.block[0].layer[1].DenseReluDense
        assert (loaded.dtype, dense.wi.weight.dtype) == (torch.float16, torch.float16)
        assert dense.wo.weight.dtype == dense.wi.int8_weight.scales.dtype == torch.float32  # T5's wo would overflow
        assert distance(logits(loaded, decoder_input_ids=IDS), logits(model, decoder_input_ids=IDS)) < 0.05
    assert model.half().dtype == torch.float16


def test_a_head_stays_in_floats_whatever_its_name(tmp_path):
    whisper = tiny("whisper", "AutoModelForSpeechSeq2Seq", **WHISPER)
    before = whisper.get_memory_footprint()
    with pytest.warns(UserWarning, match="conv1"):
        pk.quantize_model(whisper, skip=("lm_head", "fc1")).tie_weights()
    assert whisper.get_memory_footprint() < before
    for model in (whisper, reloaded(whisper, tmp_path)):
        assert model.proj_out.weight is model.model.decoder.embed_tokens.weight
    classifier = pk.quantize_model(tiny(auto="AutoModelForSequenceClassification"))
    assert type(classifier.score) is torch.nn.Linear


def test_a_tied_head_can_be_quantised(tmp_path):
    model = tiny(tie_word_embeddings=True)
    loaded = reloaded(model, tmp_path / "floats", quantization_config=hf.Int8Config(skip=()))
    pk.quantize_model(model, skip=())
    for other in (model, loaded, reloaded(loaded, tmp_path / "int8")):
        other.tie_weights()
        assert "lm_head" in int8_names(other)
        assert torch.equal(logits(other), logits(model))


def test_tied_int8_layers_are_stored_once(tmp_path):
    layers = {"num_hidden_layers": 3, "layers_block_type": ["hybrid"] * 3}
    model = tiny("zamba", attention_head_dim=64, use_mamba_kernels=False, **layers)
    loaded = reloaded(model, tmp_path / "floats", quantization_config=hf.Int8Config())
    pk.quantize_model(model)
    for other in (model, loaded, reloaded(model, tmp_path / "int8")):
        other.tie_weights()
        first, second, _ = (layer.shared_transf.self_attn.q_proj.weight_values for layer in other.model.layers)
        assert first.data_ptr() == second.data_ptr()
        assert torch.equal(logits(other), logits(model))


def test_a_model_with_a_reparametrised_layer(tmp_path):
    class Normed(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            torch.nn.utils.parametrizations.weight_norm(self.model.layers[0].mlp.up_proj)

    model = Normed(tiny().config).eval()
    loaded = reloaded(model, tmp_path / "floats", quantization_config=hf.Int8Config())
    pk.quantize_model(model)
    for other in (loaded, reloaded(model, tmp_path / "int8")):
        assert torch.equal(logits(other), logits(model))


def test_a_model_that_rescales_its_own_weights():
    with pytest.raises(RuntimeError, match="cannot be changed"):
        logits(pk.quantize_model(tiny("rwkv", num_hidden_layers=2, rescale_every=1)))
    exact, model = (tiny("rwkv", num_hidden_layers=2, rescale_every=1) for _ in range(2))
    pk.quantize_model(model, skip=("lm_head", "output", "*feed_forward.value"))
    assert 0 < distance(logits(model), logits(exact)) < 0.05


def test_a_model_whose_tied_head_was_removed():
    model = tiny(tie_word_embeddings=True)
    del model.lm_head
    assert len(int8_names(pk.quantize_model(model))) == 7


def test_another_task_gets_a_new_head_on_the_int8_body(tmp_path):
    model = pk.quantize_model(tiny())
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for body in (base, classifier.model):
        assert torch.equal(logits(body), logits(model.model))
    assert 0.05 < classifier.score.weight.std() < 0.2


def test_experts_left_in_floats_are_named(tmp_path):
    model = tiny("jetmoe", num_local_experts=4, kv_channels=32)  # its experts do not use Transformers' interface
    named = r"\d\d% of .* stay in floats.*model\.layers\.\*\.mlp\.input_linear\.weight"
    with pytest.warns(UserWarning, match=named):
        reloaded(model, tmp_path, quantization_config=hf.Int8Config())
    with pytest.warns(UserWarning, match=named):
        pk.quantize_model(model)


def test_offloading_works_for_floats_and_is_refused_for_int8(tmp_path):
    pytest.importorskip("accelerate")
    model = tiny()
    model.save_pretrained(tmp_path / "floats")
    pk.quantize_model(model).save_pretrained(tmp_path / "int8")
    head_out = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path / "spill"}
    body_out = {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_folder": tmp_path / "spill"}
    no_room = {"device_map": "auto", "max_memory": {"cpu": 20000}, "offload_folder": tmp_path / "spill"}
    load = type(model).from_pretrained
    for folder, options in (("floats", {"quantization_config": hf.Int8Config()}), ("int8", {})):
        assert torch.equal(load(tmp_path / folder, **head_out, **options)(IDS).logits, logits(model))
        for placing in (body_out, no_room):
            with pytest.raises(ValueError, match="int8 layers cannot be offloaded"):
                load(tmp_path / folder, **placing, **options)
    assert torch.equal(pk.quantize_model(load(tmp_path / "floats", **head_out))(IDS).logits, logits(model))
    with pytest.raises(ValueError, match="q_proj is offloaded"):
        pk.quantize_model(load(tmp_path / "floats", **body_out))


def test_pipeline_on_a_device(device, tmp_path):
    pytest.importorskip("accelerate")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = reloaded(tiny(), tmp_path / "floats", quantization_config=hf.Int8Config(), device_map=device)
    model.save_pretrained(tmp_path)
    greedy = {"max_new_tokens": 3, "do_sample": False}
    generate = transformers.pipeline("text-generation", str(tmp_path), device=device)
    (answer,) = generate("3 1 4", return_tensors=True, **greedy)
    truth = model.generate(IDS[:1, :3].to(device), **greedy)
    assert answer["generated_token_ids"] == truth[0].tolist()


def test_compiled_whole(tmp_path):
    model = tiny("t5", "AutoModel", d_ff=64, num_decoder_layers=1)  # it looks at a layer's weight in each call
    dense = reloaded(model, tmp_path, quantization_config=hf.Int8Config()).encoder.block[0].layer[1]
    torch.compiler.reset()
    x = torch.randn(2, 6, 64)
    assert torch.equal(torch.compile(dense, fullgraph=True, backend="aot_eager")(x), dense(x))


def test_dequantize(tmp_path):
    model = reloaded(tiny(), tmp_path / "floats", quantization_config=hf.Int8Config("15bit"))
    model.save_pretrained(tmp_path / "int8")
    before = logits(model)
    model = reloaded(model.dequantize(), tmp_path / "again")
    assert not int8_names(model) and not hasattr(model.config, "quantization_config")
    assert distance(logits(model), before) < 1e-3


def test_the_float_model_is_never_whole_on_the_gpu(gpu, tmp_path):
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 8}
    model = tiny(num_hidden_layers=8, **sizes)
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    pk.quantize(torch.ones(8, 1024, device=gpu), rotate=True)  # the first use of a GPU may allocate for good
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=hf.Int8Config(), device_map=gpu)
    assert torch.cuda.max_memory_allocated(gpu) - before < 0.35 * model.get_memory_footprint()  # int8 is 0.25
    torch.testing.assert_close(loaded.state_dict(), pk.quantize_model(model.to(gpu)).state_dict(), atol=0, rtol=0)


def test_a_model_split_between_the_gpu_and_the_cpu(gpu, tmp_path):
    pytest.importorskip("accelerate")
    model, placing = tiny(), {"model": gpu.index, "lm_head": "cpu"}
    loaded = reloaded(model, tmp_path, quantization_config=hf.Int8Config(), device_map=placing)
    torch.testing.assert_close(logits(loaded), logits(pk.quantize_model(model.to(gpu))))
    with pytest.raises(ValueError, match="int8 layers cannot be offloaded"):
        type(model).from_pretrained(
            tmp_path, quantization_config=hf.Int8Config(), device_map={"model": "cpu", "lm_head": gpu.index}
        )
