"""kernels/lib/ in a user's own kernel, with its arguments by name."""

import pytest
import torch
from toolchains import require_inspection

import portakern as pk
from portakern import inspection

PRODUCT = """
#include <lib/product.h>
template <bool Transposed>
using Factor = pk::Factor<pk::Ring<pk::SharedTile<T, Transposed ? 32 : 64, Transposed ? 64 : 32>, 2>, Transposed>;
using Team = pk::Team<4>;
using Product = pk::Product<Team, Factor<LEFT>, Factor<RIGHT>>;
struct Result { PK_FIELDS(pk::Tensor<pk::Sum<T>, 2> out; int factor;) };
struct Args { PK_FIELDS(Factor<LEFT>::Source a; Factor<RIGHT>::Source b; Result result; pk::Jobs jobs;) };

PK_KERNEL(product, Args, Product, Product::threads, 1) {
  shared.run(args.jobs, args.a, args.b, [&](pk::ProductJob job, Team& team, auto multiply) {
    team.write(args.result.out.matrix().from(job.row, job.col), multiply(),
               [&](auto sum, pk::Position) { return sum * args.result.factor; });
  });
}
"""


def product(dtype=torch.bfloat16, left=False, right=False):
    return pk.Kernel(PRODUCT, "product", {"T": dtype, "LEFT": left, "RIGHT": right})


def operands(dtype=torch.bfloat16, device="cpu"):
    a, b = (torch.randint(-9, 10, (rows, 112), device=device).to(dtype) for rows in (72, 136))
    return a, b, torch.empty(72, 136, dtype=torch.int32 if dtype == torch.int8 else torch.float32, device=device)


@pytest.mark.parametrize(
    ("dtype", "left", "right"), [(torch.int8, False, False), (torch.bfloat16, True, False), (torch.float16, True, True)]
)
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942", "gfx1100"])
def test_a_product_of_plain_and_transposed_factors(target, dtype, left, right, device):
    a, b, out = operands(dtype, device)
    with pk.config(emulate=target):
        product(dtype, left, right)(
            a=a.T.contiguous() if left else a, b=b.T.contiguous() if right else b, out=out, factor=3, jobs=6
        )
    assert torch.equal(out.double().round(), 3 * a.double() @ b.double().T)


@pytest.mark.parametrize("name", ["sm_90a", "gfx942"])
def test_transposed_factors_compile_to_the_best_instructions(name):
    assert inspection.inspect_kernel(product(left=True, right=True), require_inspection(name), "best").problems == []


@pytest.mark.parametrize("target", ["host", "sm_80", "gfx942"])
def test_an_unknown_operand_type_does_not_compile(target):
    source = """
    struct Args { float* x; };
    struct Shared { pk::SharedTile<short, 16, 16> a; pk::Team<1>::Scratch scratch; };
    PK_KERNEL(shorts, Args, Shared, pk::wave_size, 1) {
      pk::Team<1> team(shared.scratch);
      pk::Team<1>::Tile<float, 16, 16> sum;
      team.multiply(sum, shared.a, shared.a);
    }"""
    with pk.config(emulate=target), pytest.raises(pk.CompileError, match="a product's factors are pk::half"):
        pk.Kernel(source, "shorts")(torch.ones(1), grid=1)


def test_arguments_go_in_order_by_name_or_both():
    a, b, out = operands()
    launch = product().prepare(a, b=b, jobs=6, factor=1, out=out)
    launch(out=(other := torch.empty_like(out)), b=b, a=-a)
    launch(a, b, out)
    assert torch.equal(out, a.float() @ b.float().T)
    assert torch.equal(other, -out)


def test_a_wrong_name_says_what_the_kernel_takes():
    a, b, out = operands()
    with pytest.raises(TypeError, match="product lacks its arguments factor, jobs"):
        product()(a=a, b=b, out=out)
    with pytest.raises(TypeError, match="got result, but what it has left to take is: b, out, factor, jobs"):
        product()(a, result=out)
    with pytest.raises(TypeError, match=r"argument b of product must have dtype torch\.bfloat16"):
        product()(a=a, b=b.float(), out=out, factor=1, jobs=6)
    with pytest.raises(TypeError, match="by name only where PK_FIELDS declares them"):
        pk.Kernel('extern "C" __global__ void k(float* x) {}', "k")(x=out, grid=1, block=1)


def test_any_declaration_gives_its_name():
    source = """
    template <int, bool> using Number = int;
    struct Pair { PK_FIELDS(int first, second;) };
    struct Args { PK_FIELDS(Number<(2 > 1), true> in, *out; Pair a, b; /* ; */ const int* lambda;) };
    PK_KERNEL(names, Args, pk::NoShared, 1, 1) { *args.out = args.in + args.a.second + args.b.first + *args.lambda; }"""
    out, pairs = torch.zeros(1, dtype=torch.int32), {"a_first": 1, "a_second": 20, "b_first": 300, "b_second": 2}
    pk.Kernel(source, "names")(**{"in": 4, "lambda": out + 5000}, out=out, **pairs, grid=1)
    assert out.item() == 5324
