"""A persistent matmul in Triton: TMA descriptors, grouped order, and an epilogue in two halves."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def set_blocks(args):
    args["a"].block_shape = [args["BM"], 64]
    args["b"].block_shape = [args["BN"], 64]
    args["d"].block_shape = [args["BM"], args["BN"] // 2 if args["HALVES"] else args["BN"]]


CONFIGS = [
    triton.Config(
        {"BM": m, "BN": n, "HALVES": halves, "WS": ws}, warps, stages, pre_hook=set_blocks
    )
    for m, n, halves, ws, warps, stages in [
        (128, 256, True, False, 8, 4),
        (128, 256, True, False, 8, 3),
        (128, 256, False, False, 8, 3),
        (256, 128, True, False, 8, 4),
        (128, 128, False, False, 8, 5),
        (128, 128, False, False, 4, 5),
        (128, 256, False, True, 4, 3),
        (128, 128, False, True, 4, 5),
    ]
]


@triton.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul_kernel(
    a,
    b,
    d,
    A,
    B,
    D,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    HALVES: tl.constexpr,
    WS: tl.constexpr,
):
    if WS:  # Hopper's warp specialisation takes only descriptors that the kernel makes
        a = tl.make_tensor_descriptor(A, [M, K], [K, 1], [BM, 64])
        b = tl.make_tensor_descriptor(B, [N, K], [K, 1], [BN, 64])
        d = tl.make_tensor_descriptor(D, [M, N], [N, 1], [BM, BN])
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(
        tl.program_id(0), rows * columns, tl.num_programs(0), flatten=not WS, warp_specialize=WS
    ):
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


def matmul(a, weight):
    (m, k), n = a.shape, weight.shape[0]
    assert weight.shape[1] == k
    d = a.new_empty(m, n)
    triton.set_allocator(lambda size, *_: a.new_empty(size, dtype=torch.int8))
    blocks = torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 2
    descriptors = [TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, weight, d)]
    matmul_kernel[(blocks,)](*descriptors, a, weight, d, m, n, k)
    return d
