import torch

from race.case import Case, Kernel, Tensors, normal
from race.twins import matmul as twin


def ours(kernel: Kernel, a: torch.Tensor, weight: torch.Tensor) -> Tensors:
    d = a.new_empty(a.shape[0], weight.shape[0])
    kernel(a, weight.t(), d)
    return (d,)


CASE = Case(
    # A square, Llama 3 8B's projection to q, k and v, and ViT-B's first MLP layer on 64 images.
    shapes=[
        {"m": 4096, "n": 4096, "k": 4096},
        {"m": 2048, "n": 6144, "k": 4096},
        {"m": 12608, "n": 3072, "k": 768},
    ],
    small_shape={"m": 136, "n": 264, "k": 136},
    inputs=lambda m, n, k: (normal(m, k), normal(n, k)),
    reference=lambda a, weight: (a.double() @ weight.double().t(),),
    ours=ours,
    twin=lambda a, weight: (twin.matmul(a, weight),),
    peer="ours",
    twin_source=[twin],
    sweep=[
        {"rows": 64, "width": 256},
        {"rows": 64, "width": 256, "down": 1},
        {"down": 1},
        {"down": 1, "across": 2},
        {"band": 4},
        {"width": 192},
        {"width": 192, "down": 1},
    ],
)
