"""One seeded random case: what it draws, how its tensors lie in memory, and how its results are judged."""

import collections
import random

import torch
from fences import FencedTrial
from torch.utils._pytree import tree_map_only

from portakern.suite import accuracy

LAYOUTS = ("plain", "plain", "offset", "padded", "permuted", "stepped", "broadcast")
MOST_SAMPLES = 40


class RandomTrial(FencedTrial):
    """`form` draws what chooses kernels. Several cases share its seed, since compiling takes longer than running.

    `sizes` draws the rest of the call.
    """

    def __init__(self, device, form, case):
        super().__init__(device, case)
        self._seeds, self._samples, self._inputs = (form, f"{form} {case}"), collections.defaultdict(list), []
        self.calls = []

    def size(self, most, least=0):
        """Often small, or beside a multiple of a tile."""
        near_edge = 2 ** self.sizes.randint(3, 7) * self.sizes.randint(1, 3) + self.sizes.randint(-1, 1)
        kinds = (self.sizes.randint(0, 4), near_edge, self.sizes.randint(1, most), self.sizes.randint(1, most))
        size = self.sizes.choice(kinds)
        return max(least, size if size <= most else self.sizes.randint(1, most))

    def maybe(self, chance=0.4, /, **options):
        return {name: value for name, value in options.items() if self.form.random() < chance}

    def laid_out(self, values):
        """The same values, with poison in any gaps. Only a broadcast changes them."""
        layout, order = self._layouts.choice(LAYOUTS), list(range(values.dim()))
        dim = self.sizes.randrange(max(values.dim(), 1))
        if layout == "broadcast" and values.dim() and values.is_floating_point() and values.float().isfinite().all():
            return self.tensor(values.narrow(dim, 0, min(values.shape[dim], 1)), values.dtype).expand_as(values)
        if layout == "permuted":
            self.sizes.shuffle(order)
        strides, extent = [0] * values.dim(), 2 if layout == "stepped" else 1
        for n in reversed(order):
            strides[n] = extent
            extent *= values.shape[n] + (self.sizes.choice((0, 1, 8)) if layout == "padded" else 0)
        offset = self.sizes.randint(1, 9) if layout == "offset" else 0
        last = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        memory = self.empty((offset + (last + 1 if values.numel() else 0),), dtype=values.dtype)
        view = memory[offset:].as_strided(values.shape, strides).copy_(values)
        self._inputs.append((memory.view(torch.uint8), memory.view(torch.uint8).clone()))
        return view

    def upstream(self, result):
        return self.laid_out(super().upstream(result))

    def arguments(self, *args, **options):
        args, options = tree_map_only(torch.Tensor, self.laid_out, (args, options))
        self.calls.append(
            tree_map_only(torch.Tensor, lambda x: f"{x.dtype} {[*x.shape]} {x.stride()}", (args, options))
        )
        return args, options

    def check(self, op, *args, learns=True, wrt=(), factor=None, **options):
        args, options = self.arguments(*args, **options)
        rule = {"factor": factor} if factor else {}
        if learns:
            self.compare_gradients(op, *args, wrt=wrt, **rule, **options)
        else:
            self.compare(op, *args, **rule, **options)

    def judge(self, what, ours, truth, baseline, factor):
        accuracy.error_share(ours, truth, baseline, factor)  # raises for a wrong shape, dtype, NaN or infinity
        self._samples[what, factor].append([x.detach().flatten() for x in (ours, truth, baseline)])

    def run(self, case):
        """Holds the case to the accuracy rule.

        Over few elements, the baseline can be nearly exact by luck. So a case that breaks the rule is run with new
        values, and the rule is applied to all its runs together, the first included.
        """
        for _ in range(MOST_SAMPLES):
            self.form, self.sizes = map(random.Random, self._seeds)
            self._layouts = random.Random(f"{self._seeds[0]} layouts")
            with self.guarding():
                case(self)
            assert all(torch.equal(*pair) for pair in self._inputs), "an input was changed"
            self._inputs.clear()
            shares = {
                what: accuracy.error_share(*map(torch.cat, zip(*samples, strict=True)), factor)
                for (what, factor), samples in self._samples.items()
            }
            if max(shares.values(), default=0) <= 1:
                break
        for what, share in shares.items():
            self.within(share, what)
