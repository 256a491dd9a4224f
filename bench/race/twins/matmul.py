"""A persistent matmul in Triton: TMA descriptors, grouped order, and an epilogue in two halves.

It has no warp specialisation, which the autotuner chose at none of the shapes on an H200.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def set_blocks(args):
    args["a"].block_shape = [args["BM"], 64]
    args["b"].block_shape = [args["BN"], 64]
    args["d"].block_shape = [args["BM"], args["BN"] // 2 if args["HALVES"] else args["BN"]]


CONFIGS = [
    triton.Config({"BM": m, "BN": n, "HALVES": halves}, warps, stages, pre_hook=set_blocks)
    for m, n, warps, deepest in [(128, 256, 8, 4), (256, 128, 8, 4), (128, 128, 4, 6)]
    for halves, stages in [(True, deepest), (True, deepest - 1), (False, deepest - 1)]
]


@triton.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul_kernel(
    a,
    b,
    d,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    HALVES: tl.constexpr,
):
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        row, column = tl.swizzle2d(tile // columns, tile % columns, rows, columns, 8)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, 64):
            total = tl.dot(a.load([row * BM, k]), b.load([column * BN, k]).T, total)
        if HALVES:
            left, right = total.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
            d.store([row * BM, column * BN], left.to(d.dtype))
            d.store([row * BM, column * BN + BN // 2], right.to(d.dtype))
        else:
            d.store([row * BM, column * BN], total.to(d.dtype))


def matmul(a, weight, sm_count):
    assert a.shape[1] == weight.shape[1]
    d = a.new_empty(len(a), len(weight))
    descriptors = [TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, weight, d)]
    matmul_kernel[(sm_count,)](*descriptors, *d.shape, a.shape[1])
    return d
