import torch
from liger_kernel.ops import layer_norm as liger

from race.case import Case, Kernel, Tensors, normal
from race.cases import layer_norm


def inputs(rows: int, width: int) -> Tensors:
    x, weight, bias = layer_norm.inputs(rows, width)
    _, mean, rstd = layer_norm.reference(x, weight, bias)
    return normal(rows, width), x, weight, mean.float(), rstd.float()


def reference(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *_: torch.Tensor) -> Tensors:
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, torch.zeros_like(weight))]
    y = torch.nn.functional.layer_norm(leaves[0], weight.shape, *leaves[1:], layer_norm.EPS)
    return tuple(torch.autograd.grad(y, leaves, dy.double()))


def ours(kernel: Kernel, *inputs: torch.Tensor) -> Tensors:
    _, x, weight, *_ = inputs
    gradients = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)
    kernel(*inputs, *gradients)
    return gradients


CASE = Case(
    shapes=layer_norm.CASE.shapes,
    small_shape={"rows": 37, "width": 200},
    inputs=inputs,
    reference=reference,
    ours=ours,
    twin=lambda dy, x, w, mean, rstd: liger.layer_norm_backward(dy, x, w, w, mean, rstd),
    peer="Liger",
    twin_source=[liger._layer_norm_backward_kernel, liger.layer_norm_backward],
    # Leaving out a gradient, tensors of any rank, and other vendors' cards.
    lacks=dict.fromkeys(["COMPUTE_DW", "COMPUTE_DB", "compute_dw", "compute_db"], True)
    | dict.fromkeys(["needs_dw", "needs_db", "'npu'"])
    | dict(layer_norm.CASE.lacks),
)
