import torch
from liger_kernel.ops import layer_norm as liger

from race.case import Case, Kernel, Tensors, normal

EPS = 1e-5


def inputs(rows: int, width: int) -> Tensors:
    return 1 + normal(rows, width), normal(width), normal(width)


def reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Tensors:
    variance, mean = torch.var_mean(x.double(), -1, correction=0)
    rstd = (variance + EPS).rsqrt()
    return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd


def ours(kernel: Kernel, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Tensors:
    outputs = torch.empty_like(x), torch.empty(len(x)), torch.empty(len(x))
    kernel(x, weight, bias, EPS, *outputs)
    return outputs


def twin(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Tensors:
    y, _, mean, rstd, *_ = liger.layer_norm_forward(x, weight, bias, EPS)
    return y, mean, rstd


CASE = Case(
    shapes=[
        {"rows": 32768, "width": 768},
        {"rows": 16384, "width": 4096},
        {"rows": 8192, "width": 7168},
    ],
    small_shape={"rows": 5, "width": 200},
    inputs=inputs,
    reference=reference,
    ours=ours,
    twin=twin,
    peer="Liger",
    twin_source=[liger._layer_norm_forward_kernel, liger.layer_norm_forward],
    # Tensors of any rank, and other vendors' cards.
    lacks=dict.fromkeys(["shape", "dim", ".view", "kernel_args", "'xpu'"]),
)
