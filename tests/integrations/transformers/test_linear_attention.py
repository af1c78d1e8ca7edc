"""Qwen3-Next and Qwen3.5 with our gated delta rule, beside Transformers' own code."""

import copy
import importlib.util
import itertools

import pytest
import torch

import portakern as pk

transformers = pytest.importorskip("transformers")
linear_attention = pytest.importorskip("portakern.integrations.transformers.linear_attention")
pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("fla") is not None, reason="Transformers would use FLA, whose fp32 products are TF32"
)

SIZES = {
    "vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 24,
}  # fmt: skip
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
FAMILIES = {
    "qwen3_5_text": {"intermediate_size": 16},
    "qwen3_5_moe_text": EXPERTS,
    "qwen3_next": {"intermediate_size": 16, **EXPERTS},
}
IDS = torch.randint(97, (2, 23), generator=torch.Generator().manual_seed(0))
CUTS = [0, 2, 3, 14, 23]  # two documents are shorter than the convolution


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The number of tokens in each call of our rule."""
    pk.integrations.transformers.register()
    tokens = []

    def counted(q, *others, **options):
        tokens.append(q.shape[1])
        return pk.gated_delta_rule(q, *others, **options)

    monkeypatch.setattr(linear_attention, "gated_delta_rule", counted)
    return tokens


def models(device, family="qwen3_5_text"):
    """Ours and the stock one. Their states decay slowly enough to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    stock.model.layers[0].linear_attn.A_log.data.fill_(-3)
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("portakern")
    return ours, stock


def require_close(ours, theirs):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def require_same_gradients(ours, stock):
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        require_close(mine.grad, theirs.grad)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(device, family, calls):
    (ours, stock), ids = models(device, family), IDS.to(device)
    truth = stock.train()(ids, labels=ids)
    assert calls == []
    result = ours.train()(ids, labels=ids)
    assert calls == [23]
    require_close(result.logits, truth.logits)
    (result.loss + truth.loss).backward()
    require_same_gradients(ours, stock)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_padded_prompts(device, cache, calls):
    ids, mask = IDS.to(device), torch.ones_like(IDS, device=device)
    mask[1, :7] = 0
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
    result, truth = (model.generate(ids, attention_mask=mask, **options) for model in models(device))
    assert calls == [23, 1, 1, 1]
    assert torch.equal(result.sequences, truth.sequences)
    require_close(torch.stack(result.logits), torch.stack(truth.logits))


def test_every_way_to_choose_our_attention_and_back(device, calls, tmp_path):
    _, stock = models(device)
    stock.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="portakern")
    for model in (loaded, type(stock)(loaded.config)):
        model.to(device)(IDS.to(device))
    assert calls == [23, 23]
    loaded.set_attn_implementation("eager")
    assert torch.equal(loaded(IDS.to(device)).logits, stock(IDS.to(device)).logits)
    assert calls == [23, 23]


@pytest.mark.parametrize(
    ("family", "rows", "told", "options"),
    [
        ("qwen3_5_text", 1, False, {}),
        ("qwen3_5_text", 1, True, {"use_cache": False}),
        ("qwen3_next", 2, False, {"use_cache": False}),
    ],
)
def test_packed_documents_are_as_if_alone(device, family, rows, told, options):
    (ours, stock), ids = models(device, family), IDS[:rows].to(device)
    documents = [{"input_ids": IDS[0, begin:end].tolist()} for begin, end in itertools.pairwise(CUTS)]
    packed = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=told, return_seq_idx=told)(documents)
    packed = {name: x.to(device) if torch.is_tensor(x) else x for name, x in packed.items() if name != "labels"}
    if told:
        ours.train().gradient_checkpointing_enable()
    result = ours(**packed | {"input_ids": ids}, **options).logits
    truth = torch.cat([stock(ids[:, begin:end]).logits for begin, end in itertools.pairwise(CUTS)], 1)
    require_close(result, truth)
    (result.sin() + truth.sin()).sum().backward()
    require_same_gradients(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("is_packed", [False, True])
def test_it_compiles_whole(device, is_packed, monkeypatch):
    monkeypatch.setattr(linear_attention, "gated_delta_rule", pk.gated_delta_rule)
    (ours, _), ids = models(device), IDS[:1].to(device)
    positions = torch.cat([torch.arange(end - begin, device=device) for begin, end in itertools.pairwise(CUTS)])[None]
    options = {"position_ids": positions if is_packed else None, "use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    require_close(compiled(ids, **options).logits, ours(ids, **options).logits)
