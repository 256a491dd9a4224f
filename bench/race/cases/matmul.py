import torch

from race.case import Case, Kernel, Tensors, normal
from race.twins import matmul as twin


def ours(kernel: Kernel, a: torch.Tensor, weight: torch.Tensor) -> Tensors:
    d = a.new_empty(a.shape[0], weight.shape[0])
    kernel(a, weight.t(), d)
    return (d,)


def theirs(a: torch.Tensor, weight: torch.Tensor) -> Tensors:
    if not a.is_cuda:  # Triton's interpreter cannot multiply bf16
        return (twin.matmul(a.half(), weight.half(), 2).bfloat16(),)
    return (twin.matmul(a, weight, torch.cuda.get_device_properties().multi_processor_count),)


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
    twin=theirs,
    peer="ours",
    twin_source=[twin],
)
