"""PEFT's adapters on int8 layers. A merge is judged against the adapter's own effect, however small."""

import copy

import pytest
import torch
from quantized import IDS, distance, int8_names, logits, mixture, pack, reloaded, tiny

import portakern as pk
from portakern.nn import conversion

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(autouse=True)
def registered():
    pk.integrations.peft.register()


def int8(*arguments, **settings):
    """In 15 bits, so that the rounding of activations hides no adapter."""
    return pk.quantize_model(tiny(*arguments, **settings), activations="15bit")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj", "up_proj"], **options})


@torch.no_grad()
def tune(model, size=0.03, name="default"):
    """Moves the adapter at random. At r = 4, LoRA then changes the weight by about 1.4 times `size`."""
    for key, weight in model.named_parameters():
        if f".{name}" in key and "lora_A" not in key:
            weight += size * torch.randn_like(weight)
    return model.eval()


def train(model, rate):
    """Three steps, in which the loss must fall."""
    optimizer, ids, losses = torch.optim.Adam(model.parameters(), rate), IDS.to(model.device), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model.eval()(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > losses[1] > losses[2]


def lost(merged, adapted, base):
    """The share of the adapter's effect that is wrong in the merged model."""
    return distance(merged - base, adapted - base)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", lora),
        ("llama", lambda: lora(use_dora=True)),
        ("gpt2", lambda: lora(target_modules="all-linear", lora_bias=True)),
        ("gpt2", lambda: lora(target_modules=["c_attn"], use_dora=True)),
        ("llama", lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])),
        ("llama", lambda: peft.VeraConfig(r=4, d_initial=1, target_modules=["v_proj"])),
        ("llama", lambda: peft.LNTuningConfig(target_modules=["v_proj"])),
    ],
)
def test_train_save_load_and_merge(kind, config, device, tmp_path):
    model = int8(kind).to(device)
    base, layers = logits(model), int8_names(model)
    model = peft.get_peft_model(model, config())
    train(model, 1e-2)
    adapted = logits(model)

    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(int8(kind).to(device), tmp_path / "adapter")
    assert torch.equal(logits(loaded), adapted)
    assert not any(isinstance(loaded.get_submodule(name), torch.nn.Linear) for name in int8_names(loaded))
    merged = loaded.merge_and_unload(safe_merge=True)
    assert int8_names(merged) < layers
    assert lost(logits(merged), adapted, base) < 0.01

    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(type(merged).from_pretrained(tmp_path / "merged").to(device)), logits(merged))
    pk.quantize_model(merged).save_pretrained(tmp_path / "again")
    again = type(merged).from_pretrained(tmp_path / "again").to(device)
    assert int8_names(again) == layers
    assert torch.equal(logits(again), logits(merged))


@pytest.mark.parametrize("skip", [("lm_head",), ("lm_head", "*lora_*")])
def test_adapters_first_and_a_small_one(skip, tmp_path):
    model = tune(peft.get_peft_model(tiny(), lora()), 0.002)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    pk.quantize_model(model, activations="15bit", skip=skip)
    assert {name for name, weight in model.named_parameters() if weight.requires_grad} == trained
    assert len(int8_names(model)) == 7
    with model.disable_adapter():
        base = logits(model)
    adapted, merged = logits(model), model.merge_and_unload()
    assert distance(adapted, base) < 0.01
    assert lost(logits(merged), adapted, base) < 0.1
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(type(merged).from_pretrained(tmp_path)), logits(merged))


def test_a_merge_without_register_raises(monkeypatch):
    layer = peft.tuners.lora.Linear
    monkeypatch.setattr(layer, "merge", layer.merge.__wrapped__)
    model = pk.quantize_model(tune(peft.get_peft_model(tiny(), lora())))
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match=r"peft\.register\(\)"):
            model.merge_and_unload(safe_merge=safe_merge)


def test_small_adapters_survive_bf16():
    model = peft.get_peft_model(int8(dtype=torch.bfloat16), lora())
    model.add_adapter("other", lora())
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    base, change = layer.base_layer.int8_weight.dequantize(), 0
    for name in ("default", "other"):
        change += tune(model, 0.0005, name).base_model.model.model.layers[0].mlp.up_proj.get_delta_weight(name)
        model.merge_adapter([name])
    assert (change.norm() / base.norm()).item() < 0.002  # half a step of bf16 is at least that
    assert torch.equal(layer.base_layer.weight, (base + change).bfloat16())


def test_several_adapters_merge_and_unmerge_exactly():
    model = peft.get_peft_model(int8(), lora())
    base = logits(model)
    model.add_adapter("other", lora(target_modules=["v_proj", "o_proj"]))
    tune(tune(model), name="other")
    first = logits(model)
    model.base_model.set_adapter(["default", "other"])
    both = logits(model)
    model.merge_adapter(["default"])
    assert len(int8_names(model)) == 4
    model.merge_adapter(["other"])
    assert lost(logits(model), both, base) < 0.01
    copied = copy.deepcopy(model)
    for each in (model, copied):
        each.unmerge_adapter()
        assert torch.equal(logits(each), both)
    model.set_adapter("default")
    assert lost(logits(model.merge_and_unload()), first, base) < 0.01
    assert torch.equal(logits(copied.unload()), base)


def test_a_failed_merge_changes_nothing():
    model = tune(peft.get_peft_model(int8(), lora()), float("inf"))
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_adapter(safe_merge=True)
    assert len(int8_names(model)) == 7


def test_an_initialisation_that_rewrites_the_base_raises():
    with pytest.raises(RuntimeError, match="cannot be changed"):
        peft.get_peft_model(int8(), lora(init_lora_weights="pissa"))


def test_a_model_with_no_int8_left_is_an_ordinary_one(tmp_path):
    tiny().save_pretrained(tmp_path / "floats")
    config = pk.integrations.transformers.Int8Config()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=config, dtype=torch.bfloat16
    )
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora(target_modules="all-linear"))
    merged = tune(model).merge_and_unload()
    assert {weight.dtype for weight in merged.parameters()} == {torch.float32}
    merged.half().save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()


def test_modules_to_save_are_trained_whole(tmp_path):
    model = peft.get_peft_model(int8(), lora(modules_to_save=["down_proj"]))
    model(IDS, labels=IDS).loss.backward()
    assert model.base_model.model.model.layers[0].mlp.down_proj.modules_to_save["default"].weight.grad.any()
    tune(model).save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(int8(), tmp_path)), logits(model))


def test_trainer_and_transformers_own_adapter_loading(tmp_path):
    tiny().save_pretrained(tmp_path / "floats")
    load, config = transformers.AutoModelForCausalLM.from_pretrained, pk.integrations.transformers.Int8Config()
    model = load(tmp_path / "floats", quantization_config=config)
    base, model = logits(model), peft.get_peft_model(model, lora(task_type="CAUSAL_LM"))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=1e-2, save_steps=2, gradient_checkpointing=True, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS]).train()
    assert distance(logits(model.eval()), base) > 0.05
    loaded = load(tmp_path / "checkpoint-2", quantization_config=config, device_map="cpu")
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|tied)")
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: mixture("gpt_oss"), {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        (lambda: tiny("gemma2", head_dim=32), {"target_modules": ["up_proj", "embed_tokens"]}),
        (tiny, {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_lora_on_a_packed_model(build, options, device, tmp_path):
    model = pack(build()).to(device)
    base = logits(model)
    model = peft.get_peft_model(model, lora(**options))
    train(model, 3e-3)
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    adapted = logits(model)

    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(pack(build()).to(device), tmp_path / "adapter")
    assert torch.equal(logits(loaded), adapted)
    merged = loaded.merge_and_unload(safe_merge=True)
    assert lost(logits(merged), adapted, base) < 0.01
    assert torch.equal(logits(reloaded(merged, tmp_path / "merged").to(device)), logits(merged))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
    ],
)
def test_an_adapter_from_float_experts_does_the_same_on_quantised_ones(kind, options, tmp_path):
    model, floats = pack(mixture(kind)), pack(mixture(kind))
    conversion.dequantize(floats)
    base, state = logits(model), copy.deepcopy(model.state_dict())
    floats = tune(peft.get_peft_model(floats, lora(**options)))
    floats.save_pretrained(tmp_path)
    model, adapted = peft.PeftModel.from_pretrained(model, tmp_path), logits(floats)
    assert not any(weight.dim() == 3 for weight in model.parameters())
    assert lost(logits(model), adapted, base) < 1e-3
    model.merge_adapter()
    assert lost(logits(model), adapted, base) < 1e-3
    model.unmerge_adapter()
    assert lost(logits(model), adapted, base) < 1e-3
    restored = model.unload().state_dict()
    assert restored.keys() == state.keys()
    assert all(torch.equal(restored[key], state[key]) for key in state if "int8_" in key)


def test_experts_that_have_an_adapter_already_stay_in_floats():
    model = tune(peft.get_peft_model(mixture(), lora(target_modules=["q_proj"], target_parameters=EXPERTS)))
    before = logits(model)
    with pytest.warns(UserWarning, match="stay in floats.*gate_up_proj"):
        pk.quantize_model(model, activations="float")
    assert 0 < distance(logits(model), before) < 0.05
