"""Prints the manual's table of what comes before Llama 3 8B's first answer: loading it, and compiling `generate`.

Each model has a new process with empty caches. The four run at once, which takes about 60 GB of the GPU's memory.
"""

import functools
import gc
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from figures import markdown
from torch.nn.attention import sdpa_kernel

from portakern.integrations import transformers as hf
from portakern.tools.bench import generation, gguf_file

MODELS = ("SDPA, bf16 weights", "ours, bf16 weights", "ours, int8 weights", "ours, Q4_K_M weights")
CACHES = ("PORTAKERN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
PROMPT, TOKENS = 512, 64


def loaded(path: Path, device: torch.device) -> tuple[Any, str]:
    gguf_file.write(path, generation.LLAMA_3_8B, device)
    torch.cuda.reset_peak_memory_stats()
    model, _ = hf.load_gguf(path, device=device, dtype=torch.bfloat16, tokenizer=False)
    size, held, peak = path.stat().st_size, torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    return model, f"{held / size:.3f} times its file, and {peak / size:.3f} at the peak of loading"


def first_answer(name: str, folder: Path) -> list[str]:
    os.environ |= {variable: tempfile.mkdtemp(dir=folder) for variable in CACHES}
    device, beside_file = torch.device("cuda"), ""
    if "Q4_K_M" in name:
        model, beside_file = loaded(folder / "model.gguf", device)
    else:
        model = generation.llama(device, generation.LLAMA_3_8B)
        model = generation.converted(model, "int8" in name) if "ours" in name else model
    gc.collect()
    weights = f"{torch.cuda.memory_allocated() / 1e9:.2f}"
    ids = torch.randint(1, model.config.vocab_size, (1, PROMPT + TOKENS), device=device)
    start = time.perf_counter()
    with sdpa_kernel(generation.WITHOUT_CUDNN):
        generation.generate(model, ids, PROMPT, cache_implementation="static")
    return [name, f"{time.perf_counter() - start:.0f}", f"{weights}: {beside_file}" if beside_file else weights]


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(len(MODELS), context) as pool:
        rows = list(pool.map(functools.partial(first_answer, folder=Path(folder)), MODELS))
    print(markdown(["Llama 3 8B", "Seconds for the first compiled call", "GB on the GPU"], rows), end="")
