"""The k highest logits of each token, and their softmax. A logit and its expert share one key, in
which ties go to the lower expert."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({"ROWS": r * w}, num_warps=w) for r in (1, 2, 4, 8) for w in (1, 2, 4)],
    key=["tokens", "E", "K"],
)
@triton.jit
def router_kernel(
    x_ptr, weight_ptr, chosen_ptr, tokens, E: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(E))[None, :]
    ranks = tl.arange(0, triton.next_power_of_2(K))[None, :]
    x = tl.load(x_ptr + rows * E + columns, (rows < tokens) & (columns < E), float("-inf"))
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    keys = (bits ^ (bits >> 31 & 0x7FFF0000)) | (0xFFFF - columns)
    top = tl.zeros((ROWS, ranks.shape[1]), tl.int32)
    for rank in tl.static_range(K):  # fewer instructions than tl.topk
        best = tl.max(keys, 1, keep_dims=True)
        top = tl.where(ranks == rank, best, top)
        keys = tl.where(keys == best, -(2**31), keys)
    logits = ((top ^ (top >> 31 & 0x7FFF0000)) & -0x10000).to(tl.float32, bitcast=True)
    logits = tl.where(ranks < K, logits * 1.442695041, float("-inf"))
    weights = tl.exp2(logits - tl.max(logits, 1, keep_dims=True))
    mask = (rows < tokens) & (ranks < K)
    tl.store(weight_ptr + rows * K + ranks, weights * (1 / tl.sum(weights, 1)[:, None]), mask)
    tl.store(chosen_ptr + rows * K + ranks, 0xFFFF - (top & 0xFFFF), mask)


def router(logits, k):
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, k), dtype=torch.float32)
    chosen = logits.new_empty((tokens, k), dtype=torch.int32)
    router_kernel[lambda m: (triton.cdiv(tokens, m["ROWS"]),)](
        logits, weights, chosen, tokens, experts, k
    )
    return weights, chosen
