"""Each cache, and continuous batching, against the same tiny model with Transformers' own attention, in fp32."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import portakern as pk

transformers = pytest.importorskip("transformers")
hf = pk.integrations.transformers

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
# Large weights give large scores, so that a cap, a sink or a key too many shows.
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0, "eos_token_id": None}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}
ALL_FULL = {"layer_types": ["full_attention"] * 2}  # Transformers has no block table for sliding layers
PAGE, NEW = 16, 5
PROMPTS = [[(7 * token + length) % 62 + 2 for token in range(length)] for length in (14, 1, 21)]


def models(device, name="llama", peer="eager", **settings):
    """Ours, and the same weights with the peer's attention."""
    hf.register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **HEADS, **MODELS[name], **settings)
    ours = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="portakern").eval().to(device)
    theirs = copy.deepcopy(ours)
    theirs.set_attn_implementation(peer)
    return ours, theirs


def generated(model, prompts, **options):
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    result = model.generate(ids, attention_mask=ids != 0, max_new_tokens=NEW, return_dict_in_generate=True, **options)
    return result.sequences.tolist(), result.past_key_values


@pytest.mark.parametrize("cache", ["dynamic", "static", None])
def test_each_cache_gives_sdpas_tokens(device, cache):
    ours, theirs = models(device, peer="sdpa")
    options = {"cache_implementation": cache, "use_cache": cache is not None, "disable_compile": True}
    assert generated(ours, PROMPTS, **options)[0] == generated(theirs, PROMPTS)[0]


@pytest.mark.parametrize(
    ("name", "beams", "length", "in_int8"), [("llama", 2, 32, 2), ("gemma2", 1, 32, 1), ("mistral", 1, 8, 2)]
)
def test_an_int8_cache_gives_what_its_floats_would(device, name, beams, length, in_int8):
    """Transformers' own attention reads the same cache, multiplied out."""
    ours, theirs = models(device, name)
    prompts = [prompt[: length - NEW] for prompt in PROMPTS]

    def run(model, **cache):
        return generated(model, prompts, num_beams=beams, disable_compile=True, **cache)

    tokens, cache = run(ours, past_key_values=hf.Int8Cache(ours.config, length))
    assert tokens == run(theirs, past_key_values=hf.Int8Cache(ours.config, length))[0]
    assert sum(layer.keys.dtype == torch.int8 for layer in cache.layers) == in_int8
    ids = torch.tensor(prompts[:1], device=device)
    with torch.no_grad():
        rounded, exact = (ours(ids, past_key_values=x).logits for x in (hf.Int8Cache(ours.config, length), None))
    assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()


def test_an_int8_cache_compiles_once_and_raises_when_full(device):
    torch.compiler.reset()
    ours, _ = models(device)
    counter, cache = CompileCounterWithBackend("aot_eager"), hf.Int8Cache(ours.config, 25)
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True
    expected = generated(ours, PROMPTS, past_key_values=cache, disable_compile=True)[0]
    cache.reset()
    assert generated(ours, PROMPTS, past_key_values=cache, compile_config=config)[0] == expected
    assert counter.frame_count == 1
    if device.type == "cpu":  # a GPU would be of no more use afterwards
        with pytest.raises(RuntimeError, match="Int8Cache is full"):
            ours(torch.ones(3, 1, dtype=torch.long), past_key_values=cache)


@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["padded", "unpadded"])
def test_generation_that_fills_a_static_cache_compiles_once(device, prompts):
    torch.compiler.reset()
    ours, theirs = models(device, peer="sdpa")
    counter = CompileCounterWithBackend("aot_eager")
    # `generate` copies its config deeply, all but functions.
    config = transformers.CompileConfig(fullgraph=True, backend=lambda graph, inputs: counter(graph, inputs), mode=None)
    config._compile_all_devices = True
    tokens, cache = generated(ours, prompts, cache_implementation="static", compile_config=config)
    assert tokens == generated(theirs, prompts)[0]
    assert counter.frame_count == 1
    assert cache.get_seq_length() == cache.layers[0].max_cache_len


def batched(runner, prompts=PROMPTS, page=PAGE, persistent=False, **settings):
    sizes = {"page_size" if RELEASE >= (5, 18) else "block_size": page, "num_blocks": 32, "max_batch_tokens": 64}
    config = transformers.ContinuousBatchingConfig(**{**sizes, "return_logprobs": True, **settings})
    greedy = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False)
    results = list(runner.generate_batch(prompts, greedy, config, persistent_manager=persistent).values())
    assert [result.error for result in results] == [None] * len(prompts)
    return results


def require_same(results, theirs):
    for result in results:
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=theirs.device)
        best = theirs(ids).logits[0, -NEW - 1 : -1].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values.cpu(), rtol=0, atol=1e-4)


class Watch(TorchDispatchMode):
    """Notes the ops in a model's forward passes, which continuous batching runs in a thread of its own."""

    def __init__(self, model):
        super().__init__()
        self.names, self.tokens, self.forward = set(), [], model.forward
        model.forward = self.watched

    def watched(self, **inputs):
        if "read_index" not in inputs:
            return self.forward(**inputs)
        self.tokens.append(inputs["input_ids"].numel())
        with self:
            return self.forward(**inputs)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {}), ("mistral", {}), ("gemma2", {}), ("gemma2", ALL_FULL), ("gpt_oss", {}), ("gpt_oss", ALL_FULL)],
    ids=["plain", "window", "cap-window", "cap-table", "sinks-window", "sinks-table"],
)
def test_continuous_batching_with_prompts_in_chunks(device, name, settings):
    ours, theirs = models(device, name, **settings)
    watch = Watch(ours)
    require_same(batched(hf.ContinuousBatching(ours), max_batch_tokens=9, use_cuda_graph=False), theirs)
    assert "attention" in watch.names
    assert ("cache_append" in watch.names) == (name == "llama" or settings is ALL_FULL)
    assert ours.config._attn_implementation == "portakern"


def test_a_batch_never_waits_for_the_device(device):
    ours, _ = models(device)
    watch = Watch(ours)
    batched(hf.ContinuousBatching(ours), use_cuda_graph=False)
    assert "cache_append" in watch.names and not watch.names & {"_local_scalar_dense", "nonzero"}


def test_requests_share_a_prefix(device):
    ours, theirs = models(device)
    watch, prompts = Watch(ours), [PROMPTS[2], [*PROMPTS[2][:PAGE], 9, 3]]
    results = batched(hf.ContinuousBatching(ours), prompts, max_requests_per_batch=1, use_cuda_graph=False)
    require_same(results, theirs)
    assert sum(watch.tokens) == sum(len(prompt) + NEW - 1 for prompt in prompts) - PAGE


@pytest.mark.parametrize(
    "settings", [{"page": 4}, {"max_blocks_per_request": 0}, {"max_blocks_per_request": 1}], ids=str
)
def test_what_the_block_table_cannot_hold_is_read_by_indices(device, settings):
    ours, theirs = models(device)
    require_same(batched(hf.ContinuousBatching(ours), **settings), theirs)


@pytest.mark.parametrize("checks", ["0", "1"], ids=["plain", "checked"])
def test_batches_padded_to_fixed_shapes(device, checks, monkeypatch):
    """Compiling turns on the padding that CUDA graphs need. Three requests become four."""
    monkeypatch.setenv("PORTAKERN_CHECK", checks)
    ours, theirs = models(device)
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    padding = {"q_padding_interval_size": 16, "kv_padding_interval_size": 32, "max_requests_per_batch": 4}
    with torch.compiler.set_stance("force_eager"):
        watch = Watch(ours)
        results = batched(
            hf.ContinuousBatching(ours), max_batch_tokens=32, varlen_compile_config=config, use_cuda_graph=False,
            **padding,
        )  # fmt: skip
    require_same(results, theirs)
    assert 4 in watch.tokens and 3 not in watch.tokens


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_batches_replay_cuda_graphs_by_default(gpu, name):
    ours, theirs = models(gpu, name)
    captured = []
    ours.register_forward_pre_hook(lambda *_: captured.append(torch.cuda.is_current_stream_capturing()))
    require_same(batched(hf.ContinuousBatching(ours), max_batch_tokens=16, max_requests_per_batch=4), theirs)
    assert any(captured)


def test_a_manager_takes_requests_one_by_one_and_can_be_kept(device):
    ours, theirs = models(device)
    runner = hf.ContinuousBatching(ours)
    require_same(batched(runner, persistent=True), theirs)
    manager = runner.init_continuous_batching()
    assert manager.batch_processor is not None
    if device.type == "cuda":
        torch.cuda._sleep(500_000_000)  # what the manager's reset queues behind this must not race with the request
    manager.start()
    try:
        manager.add_request(PROMPTS[0], max_new_tokens=NEW)
        result = manager.get_result(timeout=60)
    finally:
        manager.stop()
    require_same([result], theirs)
    assert generated(ours, PROMPTS)[0] == generated(theirs, PROMPTS)[0]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_models_own_generate_batch(device, name):
    ours, theirs = models(device, name)
    if RELEASE >= (5, 19):
        with pytest.raises(ValueError, match="portakern is not supported for continuous batching"):
            batched(ours)
        return
    ours._supports_flash_attn = False  # or Transformers switches to it, where it is installed
    watch = Watch(ours)
    require_same(batched(ours, max_batch_tokens=9), theirs)
    assert "attention" in watch.names


def test_batching_refuses_what_it_cannot_do():
    ours, theirs = models("cpu")
    with pytest.raises(ValueError, match="attn_implementation='eager'"):
        batched(hf.ContinuousBatching(theirs))
    with pytest.raises(ValueError, match="multiple of 16"):
        batched(hf.ContinuousBatching(ours), page=4, max_blocks_per_request=8)
    assert ours.config._attn_implementation == "portakern"
    ours.set_attn_implementation("portakern_paged")
    with pytest.raises(NotImplementedError, match="set up for continuous batching"):
        generated(ours, PROMPTS)
