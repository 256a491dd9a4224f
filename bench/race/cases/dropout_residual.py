import math

import torch

from race.case import Case, Kernel, Tensors, normal
from race.twins import dropout_residual as twin

P = 0.1
SEED = 1234


def reference(x: torch.Tensor, residual: torch.Tensor, out: torch.Tensor) -> Tensors:
    """Takes each element's draw from `out`, and holds the share of drops to five sigmas."""
    kept, dropped = residual + x.double() / (1 - P), residual.double()
    is_dropped = (out - dropped).abs() < (out - kept).abs()
    shown = is_dropped[x.abs() > 0.1]  # a smaller x may vanish in the sum's rounding
    share = shown.double().mean().item()
    if abs(share - P) > 5 * math.sqrt(P * (1 - P) / len(shown)):
        raise ValueError(f"{share:.4f} of the elements were dropped, not {P}")
    return (torch.where(is_dropped, dropped, kept),)


def ours(kernel: Kernel, x: torch.Tensor, residual: torch.Tensor) -> Tensors:
    out = torch.empty_like(x)
    kernel(x.flatten(), residual.flatten(), P, SEED, out.flatten())
    return (out,)


CASE = Case(
    shapes=[
        {"rows": 4096, "width": 768},
        {"rows": 16384, "width": 1600},
        {"rows": 16384, "width": 4096},
    ],
    small_shape={"rows": 37, "width": 201},
    inputs=lambda rows, width: (normal(rows, width), normal(rows, width)),
    reference=reference,
    is_random=True,
    ours=ours,
    twin=lambda x, residual: (twin.dropout_residual(x, residual, P, SEED),),
    peer="ours",
    twin_source=[twin],
)
