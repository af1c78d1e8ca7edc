"""Loads all the linear layers of a GGUF model of any architecture, packed. docs/gguf.md loads whole models.

python examples/load_gguf.py MODEL.gguf [--device cpu]

Any part of a split model stands for all of it.
"""

from __future__ import annotations

import argparse
import sys

import torch
from rich.progress import track

import portakern as pk


def load(path: str, device: str) -> dict[str, pk.nn.Int8Linear]:
    tensors = {tensor.name: tensor for tensor in pk.read_gguf(path).tensors}
    matrices = [name for name, tensor in tensors.items() if len(tensor.shape) == 2 and "_embd" not in name]
    if experts := [name for name, tensor in tensors.items() if len(tensor.shape) > 2]:
        print(f"{len(experts)} tensors are not matrices, and are left out: {experts[0]}, ...", file=sys.stderr)
    layers = {}
    for name in track(matrices, "loading"):
        layer = name.removesuffix(".weight")
        bias = tensors.get(f"{layer}.bias")
        values = None if bias is None else torch.tensor(bias.data, device=device)
        layers[layer] = pk.nn.Int8Linear(pk.from_gguf(tensors[name], device=device), values)
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        layers = load(options.file, options.device)
    except (OSError, ValueError, pk.Error) as error:
        sys.exit(str(error))
    print(f"{len(layers)} layers in {sum(layer.int8_weight.nbytes for layer in layers.values()) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
