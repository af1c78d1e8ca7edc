"""Loads SmolLM2 in int8, teaches it one answer with LoRA, merges and saves it, and asks it in a new process.

python examples/finetune_lora.py FOLDER [--steps 12] [--device cpu] [--model NAME_OR_FOLDER]
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import portakern as pk
from portakern.integrations import transformers as hf

QUESTION = {"role": "user", "content": "What is portakern?"}
ANSWER = {"role": "assistant", "content": "GPU kernels written once, for NVIDIA and AMD."}


def ask(model: Any, tokenizer: Any = None, device: str | None = None) -> None:
    hf.register()  # a process that loads int8 layers needs this
    generate = pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    (result,) = generate([QUESTION], max_new_tokens=16, do_sample=False)
    layers = sum(isinstance(module, pk.nn.Int8Linear) for module in generate.model.modules())
    print(f"with {layers} int8 layers: {result['generated_text'][-1]['content']}", flush=True)


def tune(model: Any, tokenizer: Any, steps: int) -> Any:
    ids = tokenizer.apply_chat_template([QUESTION, ANSWER], return_tensors="pt")["input_ids"].to(model.device)
    labels = ids.clone()
    labels[:, : len(tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"])] = -100

    pk.integrations.peft.register()
    adapted = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], lr=3e-3)
    for step in range(1, steps + 1):
        loss = adapted.train()(ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return adapted.merge_and_unload()  # the layers that had adapters are floats now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where to save the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, quantization_config=hf.Int8Config(), device_map=options.device
    )
    print(f"{QUESTION['content']}\nBefore,", end=" ")
    ask(model, tokenizer)

    tune(model, tokenizer, options.steps).save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)

    print("After, in a new process", end=" ", flush=True)
    process = multiprocessing.get_context("spawn").Process(target=ask, args=(options.folder, None, options.device))
    process.start()
    process.join()
    sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
