import torch
from liger_kernel.ops import softmax as liger

from race.case import Case, Kernel, Tensors, normal


def ours(kernel: Kernel, x: torch.Tensor) -> Tensors:
    y = torch.empty_like(x)
    kernel(x, y)
    return (y,)


CASE = Case(
    shapes=[
        {"rows": 65536, "width": 1024},
        {"rows": 16384, "width": 4096},
        {"rows": 2048, "width": 32000},
    ],
    small_shape={"rows": 5, "width": 200},
    inputs=lambda rows, width: (normal(rows, width),),
    reference=lambda x: (x.double().softmax(-1),),
    ours=ours,
    twin=lambda x: (liger._softmax_forward(x)[0],),
    peer="Liger",
    twin_source=[liger._softmax_single_block_forward_kernel, liger._softmax_forward],
    # The sample has no path for a row that is wider than a block.
    lacks={"_softmax_multi_block_forward_kernel": None, "multi_block_launch": False, "batch": None},
)
