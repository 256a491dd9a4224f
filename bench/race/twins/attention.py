"""Attention forward in Triton: TMA descriptors, exp2, masks only where needed, long tiles first."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def set_blocks(args):
    for name, rows in [("q", "BM"), ("k", "BN"), ("v", "BN"), ("out", "BM")]:
        args[name].block_shape = [1, args[rows], args["D"]]


@triton.jit
def load(x, head, row):
    if len(x.block_shape) == 2:
        return x.load([row, 0])
    else:
        return x.load([head, row, 0]).reshape(x.block_shape[1], x.block_shape[2])


@triton.jit
def attend(state, queries, k, v, head, start, stop, limits, WS: tl.constexpr):
    result, highest, total = state
    BN: tl.constexpr = k.block_shape[-2]
    D: tl.constexpr = k.block_shape[-1]
    unit: tl.constexpr = 1.4426950408889634 / D**0.5
    for key in tl.range(start, stop, BN, warp_specialize=WS):
        scores = tl.dot(queries, load(k, head, key).T)
        if limits is not None:
            scores = tl.where(key + tl.arange(0, BN)[None, :] < limits, scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1) * unit)
        weights = tl.exp2(scores * unit - raised[:, None])
        decay = tl.exp2(highest - raised)
        highest, total = raised, total * decay + tl.sum(weights, 1)
        values = load(v, head, key)
        result = tl.dot(weights.to(v.dtype), values, result * decay[:, None])
    return result, highest, total


CONFIGS = [
    triton.Config({"BM": m, "BN": n, "WS": False}, m // 16, stages, pre_hook=set_blocks)
    for m in (64, 128)
    for n in (64, 128)
    for stages in (2, 3, 4)
] + [
    triton.Config({"BM": 128, "BN": n, "WS": True}, 4, stages, pre_hook=set_blocks)
    for n, stages in [(128, 2), (64, 3)]
]


@triton.autotune(CONFIGS, key=["L", "D", "CAUSAL"])
@triton.jit
def attention_kernel(
    q,
    k,
    v,
    out,
    Q,
    K,
    V,
    OUT,
    L: tl.constexpr,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    WS: tl.constexpr,
):
    head, row = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    if WS:  # on Hopper it takes one loop, and only descriptors that the kernel makes
        tl.static_assert(not CAUSAL and L % BN == 0)
        q = tl.make_tensor_descriptor(Q + head * L * D, [L, D], [D, 1], [BM, D])
        k = tl.make_tensor_descriptor(K + head * L * D, [L, D], [D, 1], [BN, D])
        v = tl.make_tensor_descriptor(V + head * L * D, [L, D], [D, 1], [BN, D])
        out = tl.make_tensor_descriptor(OUT + head * L * D, [L, D], [D, 1], [BM, D])
    queries = load(q, head, row)
    zeros = tl.zeros((BM,), tl.float32)
    state = tl.zeros((BM, D), tl.float32), zeros - float("inf"), zeros
    clear = (row if CAUSAL else L) // BN * BN
    state = attend(state, queries, k, v, head, 0, clear, None, WS)
    limits = row + 1 + tl.arange(0, BM)[:, None] if CAUSAL else L
    stop = min(row + BM, L) if CAUSAL else L
    result, _, total = attend(state, queries, k, v, head, clear, stop, limits, False)
    result = (result / total[:, None]).to(out.dtype)
    if WS:
        out.store([row, 0], result)
    else:
        out.store([head, row, 0], result.reshape(1, BM, D))


def attention(q, k, v, causal):
    assert q.shape == k.shape == v.shape
    heads, length, depth = q.shape
    out = torch.empty_like(q)
    triton.set_allocator(lambda size, *_: q.new_empty(size, dtype=torch.int8))
    descriptors = [TensorDescriptor.from_tensor(x, [1, 64, depth]) for x in (q, k, v, out)]
    attention_kernel[lambda args: (triton.cdiv(length, args["BM"]), heads)](
        *descriptors, q, k, v, out, length, depth, causal
    )
    return out
