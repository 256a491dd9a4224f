import torch
from liger_kernel.ops import rope as liger

from race.case import Case, Kernel, Tensors, normal


def inputs(batch: int, tokens: int, q_heads: int, k_heads: int, size: int) -> Tensors:
    angles = torch.arange(tokens)[:, None] * 1e4 ** (torch.arange(size // 2) * -2 / size)
    q, k = (normal(batch, tokens, heads, size) for heads in (q_heads, k_heads))
    return q, k, angles.cos(), angles.sin()


def reference(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    turn = torch.complex(cos.double(), sin.double())[:, None]
    turned = (torch.complex(*x.double().chunk(2, -1)) * turn for x in (q, k))
    return tuple(torch.cat([z.real, z.imag], -1) for z in turned)


def ours(kernel: Kernel, *inputs: torch.Tensor) -> Tensors:
    kernel(*inputs)
    return inputs[:2]


def twin(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    """Liger takes views with heads before tokens, and turns them back without a copy."""
    views = q.transpose(1, 2), k.transpose(1, 2)
    turned = liger.rope_forward(*views, cos, sin, rotary_dim=q.shape[-1])
    return tuple(x.transpose(1, 2) for x in turned[:2])


CASE = Case(
    shapes=[
        {"batch": 4, "tokens": 4096, "q_heads": 32, "k_heads": 8, "size": 128},
        {"batch": 8, "tokens": 2048, "q_heads": 28, "k_heads": 4, "size": 128},
        {"batch": 2, "tokens": 8192, "q_heads": 32, "k_heads": 8, "size": 64},
    ],
    small_shape={"batch": 2, "tokens": 3, "q_heads": 6, "k_heads": 2, "size": 80},
    inputs=inputs,
    reference=reference,
    ours=ours,
    twin=twin,
    peer="Liger",
    twin_source=[liger._triton_rope, liger.rope_forward],
    # The backward pass, a table for each sequence, and tables of other ranks.
    lacks={"BACKWARD_PASS": False}
    | dict.fromkeys(
        ["cos_bs", "cos_batch_size", "batch_idx", "position_ids", "unsqueeze_dim", ".ndim"]
    ),
)
