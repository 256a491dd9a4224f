import torch

from race.case import Case, Kernel, Tensors, normal
from race.twins import router as twin


def reference(logits: torch.Tensor, ranks: torch.Tensor) -> Tensors:
    values, experts = logits.double().sort(descending=True, stable=True)
    return values[:, ranks].softmax(-1), experts[:, ranks]


def ours(kernel: Kernel, logits: torch.Tensor, ranks: torch.Tensor) -> Tensors:
    extents = len(logits), len(ranks)
    outputs = torch.empty(extents), torch.empty(extents, dtype=torch.int32)
    kernel(logits, *outputs)
    return outputs


CASE = Case(
    shapes=[
        {"tokens": 32768, "experts": 64, "k": 6},
        {"tokens": 32768, "experts": 128, "k": 8},
        {"tokens": 16384, "experts": 256, "k": 8},
    ],
    small_shape={"tokens": 37, "experts": 60, "k": 6},
    inputs=lambda tokens, experts, k: (normal(tokens, experts), torch.arange(k)),
    reference=reference,
    ours=ours,
    twin=lambda logits, ranks: twin.router(logits, len(ranks)),
    peer="ours",
    twin_source=[twin],
)
