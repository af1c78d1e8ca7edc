"""Models with attn_implementation="portakern" against the same models with eager attention, in fp32."""

import contextlib
import functools
import subprocess
import sys

import pytest
import torch
from configs import slow_but_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import portakern as pk

transformers = pytest.importorskip("transformers")

PRETRAINED = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
}
# Large weights give large scores, so that a cap, a sink or a key too many shows in the logits.
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0, "eos_token_id": 1}
RANDOM = {
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "mistral": {"sliding_window": 4},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama": {},
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 64, "num_local_experts": 2},
    "recurrent_gemma": {"block_types": ["attention", "recurrent"], "attention_window_size": 4, "lru_width": 64},
}
DECODERS = ["gpt2", "smollm2", "gemma2", "mistral", "gpt_oss"]
TEXTS = ["The capital of France is the city of", "Once upon a"]


@pytest.fixture(autouse=True)
def registered():
    pk.integrations.transformers.register()


def random_model(kind, auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings), attn_implementation="portakern").eval()


@functools.lru_cache(1)
def pretrained(name):
    auto = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[name])
        model = auto.from_pretrained(PRETRAINED[name], attn_implementation="portakern", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{PRETRAINED[name]} could not be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer(
        TEXTS, padding=True, padding_side="right" if name == "bert" else "left", return_tensors="pt"
    )


def load(name, device):
    """A model, and a padded batch for it."""
    if name in PRETRAINED:
        model, batch = pretrained(name)
    else:
        model = random_model(name, **SIZES, **HEADS, **RANDOM[name])
        batch = {
            "input_ids": torch.randint(2, 64, (2, 9)),
            "attention_mask": torch.tensor([[1] * 9, [0] * 6 + [1] * 3]),
        }
    return model.to(device), {name: batch[name].to(device) for name in ("input_ids", "attention_mask")}


@contextlib.contextmanager
def eager(model):
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    try:
        for part in parts:
            part.set_attn_implementation("eager")
        yield
    finally:
        for part in parts:
            part.set_attn_implementation("portakern")


class Watch(TorchDispatchMode):
    """Counts our attention calls and the waits for the device, and notes each op and the shape of its result."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits, self.names, self.shapes = 0, 0, set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += func is torch.ops.portakern.attention.default
        self.waits += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        self.names.add(func.overloadpacket.__name__)
        result = func(*args, **(kwargs or {}))
        self.shapes |= {tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


def require_close(ours, expected, floor=0.0):
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * max(expected.abs().max().item(), floor))


def logits_and_gradients(model, real=..., forward=None, **inputs):
    logits = (model if forward is None else forward)(**inputs).logits[real].flatten(0, -2)
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))
    return logits.detach(), torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def require_eagers_results(model, real=..., forward=None, **inputs):
    logits, gradients = logits_and_gradients(model, real, forward, **inputs)
    with eager(model):
        expected_logits, expected_gradients = logits_and_gradients(model, real, **inputs)
    require_close(logits, expected_logits)
    largest = max(gradient.abs().max().item() for gradient in expected_gradients)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        require_close(gradient, expected, floor=largest / 100)  # a key bias's true gradient is zero


def generated(model, batch, **options):
    result = model.generate(
        **batch, max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip
    return result.sequences, torch.stack(result.logits)


def require_eagers_generation(model, batch, **options):
    tokens, logits = generated(model, batch, **options)
    with eager(model):
        expected_tokens, expected_logits = generated(model, batch, **{**options, "disable_compile": True})
    assert torch.equal(tokens, expected_tokens)
    require_close(logits, expected_logits)


@pytest.mark.parametrize("name", slow_but_for(["smollm2", "bert"], [*DECODERS, "bert"]))
def test_a_padded_batch_matches_eager(device, name):
    model, batch = load(name, device)
    require_eagers_results(model, batch["attention_mask"].bool(), **batch)
    for cache in ("dynamic", "static") if name in DECODERS else ():
        require_eagers_generation(model, batch, cache_implementation=cache, disable_compile=True)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_prompt_in_pieces(device, name, cache):
    model, batch = load(name, device)
    require_eagers_generation(model, batch, cache_implementation=cache, prefill_chunk_size=3, disable_compile=True)


def packed_batch(device, *rows):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device)
    return {"input_ids": torch.randint_like(positions, 64), "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_packed_batch_matches_eager(device, name):
    require_eagers_results(load(name, device)[0], **packed_batch(device, [7, 1, 3], [2, 9]))


def causal_mask(tokens, device):
    return transformers.AttentionMaskInterface()["portakern"](1, tokens, tokens, device=device)


def flattened(device, name="mistral", **options):
    """A model, a batch of documents, and the logits that each has alone."""
    model, _ = load(name, device)
    documents = [[5, 9, 3, 7, 8, 2, 4], [9], [6, 2, 11]]
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in documents])
    batch = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}
    with eager(model):
        return model, batch, torch.cat([model(torch.tensor([ids], device=device)).logits for ids in documents], 1)


@pytest.mark.parametrize("options", [{}, {"return_flash_attn_kwargs": True}], ids=["positions", "offsets"])
@pytest.mark.parametrize("name", ["mistral", "llama4_text"])
def test_flattened_documents_do_not_see_each_other(device, name, options):
    """With a cache, which is the default. Llama 4 does not pass its positions on to the attention function."""
    model, batch, alone = flattened(device, name, **options)
    require_close(model(**batch).logits, alone)


def test_positions_that_only_the_layers_get_are_looked_at_once(device):
    q, k, v = torch.randn(3, 1, 2, 5, 32, device=device)
    mask, positions = causal_mask(5, device), torch.tensor([[0, 1, 2, 0, 1]], device=device)
    attend(q, k, v, mask, position_ids=positions)
    with Watch() as watch:
        out = attend(q, k, v, mask, position_ids=positions)
    assert watch.waits == 0
    for part in (slice(0, 3), slice(3, 5)):
        own = (x[:, :, part].transpose(1, 2) for x in (q, k, v))
        require_close(out[:, part], pk.reference.attention(*own, causal=True))


def test_flattened_documents_compile_whole(device):
    torch.compiler.reset()
    model, batch, alone = flattened(device)
    require_close(torch.compile(model, fullgraph=True, backend="aot_eager")(**batch).logits, alone)


def test_flattened_documents_in_a_captured_graph(gpu):
    model, batch, alone = flattened(gpu)
    positions, graph = torch.arange(alone.shape[1], device=gpu)[None], torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch["input_ids"], position_ids=positions, use_cache=False)
        with torch.cuda.graph(graph):
            logits = model(batch["input_ids"], position_ids=positions, use_cache=False).logits
    positions.copy_(batch["position_ids"])
    graph.replay()
    require_close(logits, alone)


@pytest.mark.parametrize(
    "positions", [[[4, 5, 6, 7, 8]], [[0, 1, 7, 8, 9]], [[0, 1, 1, 1, 2]], [[[0, 0, 0, 1, 2]]] * 3], ids=str
)
def test_positions_that_are_not_packed_sequences(device, positions):
    q, k, v = torch.randn(3, 1, 2, 5, 32, device=device)
    out = attend(q, k, v, causal_mask(5, device), position_ids=torch.tensor(positions, device=device))
    require_close(out, pk.reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True))


def test_a_step_of_decoding_does_nothing_for_padding_or_packing(device):
    model, batch = load("llama", device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    for padding, waits in ((None, 0), (mask, 1)):  # the one look at a mask
        cache = model(ids[:, :-1], attention_mask=None if padding is None else padding[:, :-1]).past_key_values
        with Watch() as watch:
            model(ids[:, -1:], attention_mask=padding, past_key_values=cache)
        assert watch.waits == waits and not watch.names & {"where", "cumsum", "amin"}


@pytest.mark.parametrize("kind", ["splinter", "align_text_model", "mpnet"])
def test_an_unpadded_encoder_sees_both_ways(device, kind):
    """Their layers do not say that they are not causal. MPNet's have attention of their own."""
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_attention_heads=2)
    build = transformers.AlignTextModel if kind == "align_text_model" else transformers.MODEL_MAPPING[type(config)]
    ids, states = torch.randint(2, 64, (2, 9), device=device), []
    for name in ("portakern", "eager"):
        torch.manual_seed(0)
        model = build._from_config(config, attn_implementation=name).eval().to(device)
        states.append([model(ids, attention_mask=mask)[0] for mask in (None, torch.ones_like(ids))])
    require_close(*map(torch.stack, states))


def test_cross_attention_with_no_mask_sees_every_key(device):
    """Mllama's neither asks the mask builder nor says that it is not causal."""
    settings = {**SIZES, **HEADS, "bos_token_id": 2, "cross_attention_layers": [1]}
    config = transformers.models.mllama.configuration_mllama.MllamaTextConfig(**settings)
    model = transformers.MllamaTextModel._from_config(config, attn_implementation="portakern").eval().to(device)
    torch.nn.init.ones_(model.layers[1].cross_attn_attn_gate)
    ids, image = torch.randint(2, 64, (2, 5), device=device), torch.randn(2, 7, 64, device=device)
    states = model(ids, cross_attention_states=image)[0]
    with eager(model):
        require_close(states, model(ids, cross_attention_states=image)[0])


def test_a_mask_that_hides_nothing_is_zeros_to_a_layer_that_computes_with_it():
    bidirectional = transformers.masking_utils.bidirectional_mask_function
    mask = transformers.AttentionMaskInterface()["portakern"](2, 3, 4, mask_function=bidirectional)
    zeros = torch.zeros(2, 1, 3, 4)
    for use in (lambda m: zeros + m, lambda m: m == 0.0, lambda m: m != 0, lambda m: m[:, 0], lambda m: m.to(int)):
        assert torch.equal(use(mask), use(zeros))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "recurrent_gemma"])
def test_padding_that_sees_no_key_is_as_with_eager(device, name, side):
    """RecurrentGemma's convolution carries it into the first real tokens."""
    model, batch = load(name, device)
    if side == "right":
        batch["attention_mask"] = batch["attention_mask"].flip(1)
    logits = model(**batch).logits
    with eager(model):
        require_close(logits, model(**batch).logits)


def test_a_model_runs_on_meta_tensors():
    """So that its calls can be recorded with no weights."""
    with torch.device("meta"), Watch() as watch:
        model, ids = random_model("mistral", **SIZES, **HEADS), torch.zeros(2, 9, dtype=torch.long)
        cache = model(ids).past_key_values
        model(ids[:, :1], past_key_values=cache)
        model(ids, attention_mask=ids)
    assert watch.calls == 3 * SIZES["num_hidden_layers"]


@pytest.mark.parametrize("kind", ["padded", "packed", "static cache"])
def test_nothing_of_size_t_by_t_is_made(device, kind):
    model, _ = load("mistral" if kind == "packed" else "llama", device)
    inputs = packed_batch(device, [30, 7], [37])
    if kind != "packed":
        inputs = {"input_ids": inputs["input_ids"], "attention_mask": inputs["position_ids"].flip(0).cummax(1)[0] > 2}

    def watched():
        with torch.no_grad(), Watch() as watch:
            if kind == "static cache":
                generated(model, inputs, cache_implementation="static", disable_compile=True)
            else:
                model(**inputs)
        return watch.calls > 0, any(shape[-2:] in [(37, keys) for keys in range(37, 41)] for shape in watch.shapes)

    assert watched() == (True, False)
    with eager(model):
        assert watched() == (False, True)


def test_cross_attention_with_a_position_bias(device):
    settings = {"vocab_size": 64, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = random_model("t5", transformers.AutoModelForSeq2SeqLM, **settings, decoder_start_token_id=0).to(device)
    batch = load("llama", device)[1]
    require_eagers_results(model, **batch, decoder_input_ids=batch["input_ids"][:, :5])
    require_eagers_generation(model, batch)


def test_a_bidirectional_window(device):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    settings = {**SIZES, **tokens, "num_attention_heads": 2, "local_attention": 2}
    model = random_model("modernbert", transformers.AutoModelForMaskedLM, **settings).to(device)
    batch = load("llama", device)[1]
    require_eagers_results(model, batch["attention_mask"].bool(), **batch)


@pytest.mark.parametrize("padded", [False, True])
def test_blocks_need_no_whole_mask_and_other_patterns_get_one(device, padded):
    masking, (model, batch) = transformers.masking_utils, load("llama", device)
    embeddings, model.config.sliding_window = model.model.embed_tokens(batch["input_ids"]), 2
    blocks = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1], [0, 0, 0, 0, 0, 0, 0, 0, -1]], device=device)
    as_gemma = {
        "or_mask_function": masking.blockwise_overlay(blocks),
        "and_mask_function": masking.sliding_window_overlay(2),
    }

    def logits(create, **pattern):
        mask = create(model.config, embeddings, batch["attention_mask"] if padded else None, None, **pattern)
        return model(inputs_embeds=embeddings, attention_mask=mask).logits

    for is_whole, create, pattern in (
        (False, masking.create_causal_mask, {"block_sequence_ids": blocks}),
        (False, masking.create_sliding_window_causal_mask, {"block_sequence_ids": blocks}),
        (False, masking.create_causal_mask, as_gemma),
        (True, masking.create_causal_mask, {"block_sequence_ids": blocks.clamp(max=0)}),  # a block in two runs
        (True, masking.create_causal_mask, {"or_mask_function": lambda batch, head, query, key: key < 3}),
        (not padded, masking.create_causal_mask, {"block_sequence_ids": blocks, **positions_of(device, [5, 4])}),
    ):
        with eager(model):
            expected = logits(create, **pattern)
        with Watch() as watch:
            require_close(logits(create, **pattern), expected)
        assert any(shape[-2:] == (9, 9) for shape in watch.shapes) == is_whole


def positions_of(device, lengths):
    return {"position_ids": packed_batch(device, lengths)["position_ids"]}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("tokens", [4, 9])
def test_chunked_attention(device, tokens, cache):
    if cache == "static" and transformers.__version__.startswith("5.17."):
        pytest.skip("Transformers 5.17 cannot make a static cache's chunked mask, for any attention")
    model, batch = load("llama4_text", device)
    batch = {name: x[:, -tokens:] for name, x in batch.items()}
    require_eagers_generation(model, batch, cache_implementation=cache, prefill_chunk_size=6, disable_compile=True)
    with Watch() as watch:
        model(**batch)
    assert not any(shape[-2:] == (9, 9) for shape in watch.shapes)


@pytest.mark.parametrize(("name", "kind"), [("mistral", "padded"), ("mistral", "packed"), ("llama4_text", "padded")])
def test_training_compiles_whole(device, name, kind):
    torch.compiler.reset()
    model, batch = load(name, device)
    inputs = {**batch, "use_cache": False} if kind == "padded" else packed_batch(device, [7, 1, 3], [2, 9])
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    require_eagers_results(model, batch["attention_mask"].bool() if kind == "padded" else ..., compiled, **inputs)


def test_decoding_compiles_once(device):
    torch.compiler.reset()
    model, batch = load("llama", device)
    on_host = {} if device.type == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **on_host)
    config._compile_all_devices = True
    with torch._dynamo.config.patch(error_on_recompile=True):
        require_eagers_generation(model, batch, cache_implementation="static", compile_config=config)
    assert hasattr(model, "_compiled_call")


def attend(*tensors, **options):
    return transformers.AttentionInterface()["portakern"](torch.nn.Identity(), *tensors, **options)[0]


@pytest.mark.parametrize(
    ("queries", "theirs", "ours"),
    [
        (3, {}, {"causal": "top_left"}),
        (1, {}, {}),
        (3, {"is_causal": False}, {}),
        (1, {"sliding_window": 3}, {"window": (2, 0)}),
        (7, {"sliding_window": 3, "is_causal": False}, {"window": (2, 2)}),
        (7, {"dropout": 0.5, "scaling": 0.5}, {"causal": True, "dropout_p": 0.5, "scale": 0.5}),
    ],
)
def test_conventions_without_a_mask(device, queries, theirs, ours):
    q, k, v = (torch.randn(2, 2, tokens, 32, device=device) for tokens in (queries, 7, 7))
    torch.manual_seed(0)
    out = attend(q, k, v, None, **theirs)
    torch.manual_seed(0)
    require_close(out, pk.reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), **ours))


def test_offsets_with_a_position_bias(device):
    (q, k, v), bias = torch.randn(3, 1, 2, 7, 32, device=device), torch.randn(1, 2, 7, 7, device=device)
    offsets = torch.tensor([0, 3, 7], device=device)
    out = attend(q, k, v, None, position_bias=bias, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    for part in (slice(0, 3), slice(3, 7)):
        own = (x[:, :, part].transpose(1, 2) for x in (q, k, v))
        require_close(out[:, part], pk.reference.attention(*own, causal=True, mask=bias[..., part, part]))


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "indices", "block_table"])
def test_what_is_not_implemented_raises(name):
    with pytest.raises(NotImplementedError, match=name):
        attend(*torch.zeros(3, 1, 2, 4, 32), None, **{name: True})


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize(("kind", "error"), [("bloom", NotImplementedError), ("mpt", AttributeError)])
def test_a_model_with_its_own_attention_is_refused(kind, error, tokens):
    model = random_model(kind, vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(error, match="computes with its attention mask itself"):
        model(torch.ones(1, tokens, dtype=torch.long))


def test_importing_portakern_imports_none_of_the_libraries():
    libraries = {"transformers", "fla", "triton", "torch.distributed.tensor"}
    code = f"import sys, portakern; portakern.integrations.fla.register; print({libraries} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
