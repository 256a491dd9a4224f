"""residual + dropout(x). One call of Philox serves four neighbours."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({"BLOCK": b}, num_warps=w) for b in (1024, 2048, 4096, 8192) for w in (4, 8)],
    key=["n"],
)
@triton.jit
def dropout_residual_kernel(x_ptr, residual_ptr, out_ptr, n, p, seed, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n).to(tl.float32)
    residual = tl.load(residual_ptr + offsets, mask=offsets < n).to(tl.float32)
    r0, r1, r2, r3 = tl.rand4x(seed, tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4))
    keep = tl.interleave(tl.interleave(r0, r2), tl.interleave(r1, r3)) >= p
    out = residual + tl.where(keep, x * (1 / (1 - p)), 0)
    tl.store(out_ptr + offsets, out, mask=offsets < n)


def dropout_residual(x, residual, p, seed):
    out, n = torch.empty_like(x), x.numel()
    dropout_residual_kernel[lambda m: (triton.cdiv(n, m["BLOCK"]),)](x, residual, out, n, p, seed)
    return out
