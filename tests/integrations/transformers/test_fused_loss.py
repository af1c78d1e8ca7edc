"""`fuse_loss` gives the stock model's loss and gradients, or refuses."""

import copy
import inspect

import pytest
import torch
from quantized import IDS, distance, mixture, tiny

import portakern as pk
from portakern.integrations import transformers as hf

transformers = pytest.importorskip("transformers")

LABELS = IDS.masked_fill(IDS == 5, -100)


def step(model, **inputs):
    model.train().zero_grad()
    torch.manual_seed(0)
    inputs = {"input_ids": IDS, "labels": LABELS, **inputs}
    output = model(**{name: x.to(model.device) if torch.is_tensor(x) else x for name, x in inputs.items()})
    output.loss.backward()
    return output, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def require_match(stock, fused=None, within=1e-5, **inputs):
    fused = hf.fuse_loss(copy.deepcopy(stock)) if fused is None else fused
    (ours, gradients), (theirs, truth) = step(fused, **inputs), step(stock, **inputs)
    assert ours.logits is None and [*ours] == [name for name in theirs if name != "logits"]
    assert distance(ours.loss, theirs.loss) < within and distance(gradients, truth) < within


class Wrapper(transformers.PreTrainedModel):
    def __init__(self, inner):
        super().__init__(inner.config)
        self.inner = inner

    _supports_sdpa = True

    def get_output_embeddings(self):
        return self.inner.lm_head

    def forward(self, input_ids, labels=None):
        return self.inner(input_ids, labels=labels)


MODELS = {
    "around a whole model": lambda: Wrapper(tiny()),
    "plain": tiny,
    "tied": lambda: tiny("gpt2"),
    "capped": lambda: tiny("gemma2", head_dim=32, final_logit_softcapping=0.7),
    "multiplied": lambda: tiny("cohere", logit_scale=0.3),
    "divided": lambda: tiny("granite", logits_scaling=3.0),
    "biased": lambda: tiny("phi"),
    "with a router's loss": lambda: mixture("mixtral", output_router_logits=True, router_aux_loss_coef=0.5),
    "with a loss of its own": lambda: tiny("trocr", decoder_ffn_dim=64),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_are_the_stock_models(name, device):
    model = MODELS[name]().to(device)
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    require_match(model)


def test_labels_in_every_form(device):
    model = tiny().to(device)
    require_match(model, num_items_in_batch=torch.tensor(23))
    require_match(model, shift_labels=LABELS.flip(1))
    require_match(model, labels=IDS, ignore_index=1)
    require_match(model, labels=LABELS[:, -3:], logits_to_keep=3)
    require_match(model, **transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in IDS.tolist()]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device):
    model = tiny().to(device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    require_match(model)


def test_only_training_with_labels_loses_the_logits():
    stock = tiny()
    model = copy.deepcopy(stock)
    assert hf.fuse_loss(hf.fuse_loss(model)) is model
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert torch.equal(model.eval()(IDS, labels=LABELS).logits, stock(IDS).logits)
    assert torch.equal(model.train()(IDS).logits, stock(IDS).logits)
    assert torch.equal(*(each.generate(IDS, max_new_tokens=2, do_sample=False) for each in (model, stock)))
    assert model(IDS, labels=LABELS, return_dict=False)[1] is None


def test_a_copy_has_its_own_weights_and_a_new_head_is_found():
    stock, fused = tiny(), copy.deepcopy(hf.fuse_loss(tiny()))
    for model in (stock, fused):
        torch.manual_seed(0)
        model.set_output_embeddings(torch.nn.Linear(64, 32))
    require_match(stock, fused)


@pytest.mark.parametrize("first", [False, True], ids=["adapted first", "fused first"])
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft(first, saved, device):
    peft = pytest.importorskip("peft")

    def adapted(model):
        options = {"target_modules": ["q_proj"], "modules_to_save": saved, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).to(device)

    require_match(adapted(tiny()), adapted(hf.fuse_loss(tiny())) if first else hf.fuse_loss(adapted(tiny())))


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_accumulation_and_evaluation(bf16, device, tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": IDS[n % 2], "labels": IDS[n % 2].masked_fill(torch.arange(6) < n, -100)} for n in range(4)]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=device.type == "cpu", bf16=bf16, **options)
    before, moves, losses = torch.nn.utils.parameters_to_vector(tiny().parameters()), [], []
    for model in (hf.fuse_loss(tiny()), tiny()):
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        losses.append(trainer.train().training_loss)
        moves.append(torch.nn.utils.parameters_to_vector(model.parameters()).cpu() - before)
        assert trainer.predict(data).predictions.shape == (4, 6, 32)
        unwrapped = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        assert (step(unwrapped)[0].logits is None) == (len(moves) == 1)
    assert losses[0] == pytest.approx(losses[1], rel=3e-3 if bf16 else 1e-5)
    assert distance(*moves) < (2e-2 if bf16 else 1e-5)


@pytest.mark.slow
def test_a_fused_model_compiles_whole(device):
    torch.compiler.reset()
    stock = MODELS["capped"]().to(device)
    fused = hf.fuse_loss(copy.deepcopy(stock))
    require_match(stock, torch.compile(fused, fullgraph=True, backend="aot_eager"), use_cache=False)


def hooked():
    model = tiny()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits + 1)
    return model


def with_loss(function):
    model = tiny()
    model.loss_function = lambda logits, labels, **_: function(logits.view(-1, 32), labels.view(-1))
    return model


def with_adapted_head():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["lm_head"]))


REFUSED = {
    "its head has hooks": hooked,
    "its head is quantised": lambda: pk.quantize_model(tiny(), skip=()),
    "`linear` on its logits": with_adapted_head,
    "`logsumexp` on its logits": lambda: with_loss(lambda logits, _: logits.logsumexp(-1).mean()),
    "cross-entropy has weight": lambda: with_loss(torch.nn.CrossEntropyLoss(torch.ones(32))),
    "not the cross-entropy": lambda: with_loss(lambda *_: torch.zeros(())),
    "gives no linear layer": lambda: tiny(auto="AutoModelForSequenceClassification"),
    "takes no labels": lambda: tiny(auto="AutoModel"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_loss_that_cannot_be_matched_is_refused_at_once(reason):
    model = REFUSED[reason]()
    before = model(IDS)[0]
    with pytest.raises(ValueError, match=reason):
        hf.fuse_loss(model)
    assert torch.equal(model(IDS)[0], before)


def test_a_later_change_is_refused_at_the_next_step():
    model = hf.fuse_loss(tiny())
    model.loss_function = lambda logits, **_: logits.mean()
    with pytest.raises(ValueError, match="`mean` on its logits"):
        step(model)
    with pytest.raises(TypeError, match="must be a Transformers model"):
        hf.fuse_loss(model.lm_head)


def test_a_replica_for_data_parallel_runs_its_own_layers():
    replica, other = hf.fuse_loss(tiny())._replicate_for_data_parallel(), tiny()
    torch.nn.init.normal_(other.lm_head.weight)
    replica.model, replica.lm_head = other.model, other.lm_head
    require_match(copy.deepcopy(other), replica)
