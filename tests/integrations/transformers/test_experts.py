"""Mixtures of experts on quantised weights, against Transformers' own loop over the experts."""

import copy
import pickle
import weakref

import pytest
import torch
from quantized import IDS, distance, logits, mixture, pack, packed, reloaded, tiny

import portakern as pk
from portakern.integrations import transformers as hf
from portakern.nn import experts

pytest.importorskip("transformers.integrations.moe")


def experts_of(model, layer=0):
    return model.model.layers[layer].mlp.experts


def routed(tokens, device="cpu"):
    """The last expert gets no row."""
    inputs = torch.randn(tokens, 64), torch.rand(tokens, 3).topk(2).indices, torch.rand(tokens, 2)
    return [each.to(device).requires_grad_(each.is_floating_point()) for each in inputs]


def with_gradients(module, x, index, weights):
    out = module(x, index, weights)
    biases = [bias for name, bias in sorted(module.named_parameters()) if name.endswith("bias")]
    upstream = torch.linspace(-1, 2, out.numel(), device=out.device).view_as(out)
    return out, *torch.autograd.grad(out, (x, weights, *biases), upstream)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_every_way_in_and_out_gives_the_same_logits(kind, tmp_path):
    model = mixture(kind, experts_implementation="eager")
    floats, inputs = copy.deepcopy(experts_of(model)), routed(6)
    loaded = reloaded(model, tmp_path / "floats", quantization_config=hf.Int8Config())
    truth = logits(pk.quantize_model(model))
    assert 0 < distance(experts_of(model)(*inputs), floats(*inputs)) < 0.03
    assert not any(weight.dim() == 3 for weight in model.parameters())
    for other in (loaded, reloaded(loaded, tmp_path / "a"), reloaded(model, tmp_path / "b")):
        assert torch.equal(logits(other), truth)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("up_kind", ["Q4_0", "Q8_0"])
def test_given_weights_with_their_gradients(kind, up_kind, device):
    floats = experts_of(mixture(kind, experts_implementation="eager"))
    gate, up, down = (packed(each, 4, 64, 64) for each in ("Q4_0", up_kind, "Q4_0"))
    if kind == "gpt_oss":
        floats.gate_up_proj.data[..., ::2], floats.gate_up_proj.data[..., 1::2] = (
            gate.dequantize().mT,
            up.dequantize().mT,
        )
        floats.down_proj.data = down.dequantize().mT
    else:
        floats.gate_up_proj.data = torch.cat((gate.dequantize(), up.dequantize()), 1)
        floats.down_proj.data = down.dequantize()
    ours = copy.deepcopy(floats)
    pk.nn.set_expert_weights(ours, gate=gate, up=up, down=down, activations="float")
    assert hasattr(ours, "int8_gate_up") == (up_kind == "Q4_0")
    for tokens in (1, 6):
        inputs = routed(tokens, device)
        results = (with_gradients(module.to(device), *inputs) for module in (ours, floats))
        assert all(distance(*pair) < 1e-5 for pair in zip(*results, strict=True))
    assert ours(*routed(0, device)).shape == (0, 64)
    experts.restore(ours)
    torch.testing.assert_close(ours.state_dict(), floats.state_dict())


def test_wrong_weights_are_refused_and_change_nothing():
    module, weight = experts_of(mixture()), packed("Q4_0", 4, 64, 64)
    with pytest.raises(ValueError, match="both gate and up; got down, gate"):
        pk.nn.set_expert_weights(module, gate=weight, down=weight)
    with pytest.raises(ValueError, match=r"gate_up must have shape \[4, 128, 64\]"):
        pk.nn.set_expert_weights(module, gate_up=weight, down=weight)
    with pytest.raises(TypeError, match="experts interface"):
        pk.nn.set_expert_weights(torch.nn.Linear(2, 2), gate_up=weight, down=weight)
    assert experts.is_float(module)


def test_options_reach_experts_and_the_rest_stay_floats(tmp_path):
    model = mixture(num_hidden_layers=3)
    options = {"skip": ["lm_head", "*.0.mlp.experts", "*.1.*.down_proj"], "overrides": {"down_proj": "float"}}
    loaded = reloaded(model, tmp_path / "floats", quantization_config=hf.Int8Config(**options))
    pk.quantize_model(model, **options)
    for other in (model, loaded, reloaded(model, tmp_path / "int8"), pickle.loads(pickle.dumps(model))):
        assert [experts.is_quantized(experts_of(other, layer)) for layer in range(3)] == [False, False, True]
        last = experts_of(other, 2)
        assert (last.int8_gate_up.activations, last.int8_down.activations) == ("row", "float")
        assert torch.equal(logits(other), logits(model))


def test_loading_holds_one_float_weight_of_experts_at_a_time(tmp_path, monkeypatch):
    from portakern.integrations.transformers import quantizer

    seen, alive = [], []

    def watched(floats, **options):
        if floats.dim() == 3:
            seen.append(weakref.ref(floats.untyped_storage()))
            alive.append(sum(storage() is not None for storage in seen))
        return pk.quantize(floats, **options)

    monkeypatch.setattr(quantizer, "quantize", watched)
    reloaded(mixture(num_hidden_layers=2), tmp_path, quantization_config=hf.Int8Config())
    assert alive == [1] * 4


def test_a_router_that_is_a_linear_layer_stays_in_floats():
    model = pk.quantize_model(tiny("hunyuan_v1_moe", num_experts=4, moe_topk=2, head_dim=32))
    assert experts.is_quantized(experts_of(model))
    assert type(model.model.layers[0].mlp.gate.wg) is torch.nn.Linear


def test_float_and_int8_experts_refuse_each_others_weights(tmp_path):
    floats, ours = mixture(), pk.quantize_model(mixture(), skip=("lm_head", "*attn*"))
    with pytest.raises(RuntimeError, match="these experts are int8"):
        ours.load_state_dict(floats.state_dict(), strict=False)
    ours.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):  # as in a process that has not registered the quantiser
        type(floats).from_pretrained(tmp_path, config=floats.config)


def test_compiled_whole(device):
    block = pk.quantize_model(mixture("gpt_oss")).model.layers[0].mlp.to(device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    with torch.no_grad():
        for tokens in (6, 1):
            x = torch.randn(1, tokens, 64, device=device)
            torch._dynamo.maybe_mark_dynamic(x, 1)
            assert torch.equal(compiled(x)[0], block(x)[0])


def test_no_value_is_read_on_the_host():
    module = experts_of(pk.quantize_model(mixture("gpt_oss"))).to("meta")
    assert module(*routed(6, "meta")).shape == (6, 64)


@pytest.mark.parametrize(
    ("kind", "convert", "batch"),
    [("qwen3_moe", pk.quantize_model, 1), ("gpt_oss", pk.quantize_model, 2), ("qwen3_moe", pack, 1)],
)
@torch.no_grad()
def test_a_decoding_step_is_captured_and_never_waits(kind, convert, batch, gpu):
    from transformers import StaticCache

    hf.register()
    model = convert(mixture(kind, layer_types=["full_attention"])).to(gpu, torch.bfloat16)
    model.set_attn_implementation("portakern")
    ids, caches = IDS[:batch].to(gpu), [StaticCache(model.config, max_cache_len=16) for _ in range(2)]
    token, graph = ids[:, :1].clone(), torch.cuda.CUDAGraph()
    for cache in caches:
        model(ids, past_key_values=cache)
        model(token, past_key_values=cache)
    with torch.cuda.graph(graph):
        replayed = model(token, past_key_values=caches[0]).logits
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps = []
        for at in range(1, 5):
            token.copy_(ids[:, at : at + 1])
            graph.replay()
            steps.append((replayed.clone(), model(token, past_key_values=caches[1]).logits))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(*pair) for pair in steps)
    assert not torch.equal(steps[0][0], steps[1][0])


@torch.no_grad()
def test_experts_under_inductor_and_its_graphs(gpu):
    module = experts_of(pk.quantize_model(mixture("gpt_oss"))).to(gpu)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = routed(2, gpu)
        assert distance(compiled(*inputs), module(*inputs)) < 0.01  # a fused gate may round an activation otherwise
