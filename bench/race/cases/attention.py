import torch

from race.case import Case, Kernel, Tensors, normal
from race.twins import attention as twin


def inputs(heads: int, length: int, depth: int, causal: int) -> Tensors:
    """The last has one element if the attention is causal, and else none."""
    return (*(normal(heads, length, depth) for _ in range(3)), torch.zeros(causal))


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: torch.Tensor) -> Tensors:
    hidden = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1) & bool(len(causal))
    out = torch.empty_like(q, dtype=torch.float64)
    for head in range(len(q)):
        scores = q[head].double() @ k[head].double().t() * q.shape[2] ** -0.5
        out[head] = scores.masked_fill_(hidden, -torch.inf).softmax(-1) @ v[head].double()
    return (out,)


def ours(
    kernel: Kernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: torch.Tensor
) -> Tensors:
    out = torch.empty_like(q)
    kernel(q, k, v, out, causal=len(causal))
    return (out,)


def theirs(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: torch.Tensor) -> Tensors:
    if not q.is_cuda:  # Triton's interpreter cannot multiply bf16
        q, k, v = q.half(), k.half(), v.half()
    return (twin.attention(q, k, v, bool(len(causal))).bfloat16(),)


CASE = Case(
    # A diffusion transformer, Llama 3 8B on one long prompt, and GPT-2 on 32 sequences.
    shapes=[
        {"heads": 48, "length": 4096, "depth": 128, "causal": 0},
        {"heads": 32, "length": 8192, "depth": 128, "causal": 1},
        {"heads": 384, "length": 1024, "depth": 64, "causal": 1},
    ],
    small_shape={"heads": 2, "length": 300, "depth": 64, "causal": 1},
    inputs=inputs,
    reference=reference,
    ours=ours,
    twin=theirs,
    peer="ours",
    twin_source=[twin],
)
