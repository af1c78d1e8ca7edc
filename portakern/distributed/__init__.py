"""Several devices, on `torch.distributed`: the ops take DTensors, and attention can be split along its tokens."""

from portakern.distributed import imports
from portakern.distributed.context_parallel import context_parallel_attention, join_tokens, shard_tokens

__all__ = ["context_parallel_attention", "join_tokens", "shard_tokens"]

# DTensor takes several times as long to import as this package does, so its rules wait for whoever needs it.
imports.follow("torch.distributed.tensor", "portakern.distributed.rules")
