"""What a module of cases/ says about a sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Tensors = tuple[torch.Tensor, ...]

# Launches the sample's kernel on tensors and scalars. Keywords are its numbers for expansion.
Kernel = Callable[..., None]


@dataclass(frozen=True)
class Case:
    """`inputs(**shape)` makes the arguments of `reference`, of `twin`, and of `ours` after its
    kernel. Those three return the same outputs; `ours` and `twin` allocate theirs, or work in
    place. PyTorch's default device is set."""

    shapes: Sequence[Mapping[str, int]]
    small_shape: Mapping[str, int]  # for --simulate
    inputs: Callable[..., Tensors]
    reference: Callable[..., Tensors]
    ours: Callable[..., Tensors]
    twin: Callable[..., Tensors]
    peer: str  # whose the twin is

    # The twin's lines: functions and kernels of a library, or a whole module of twins/.
    twin_source: Sequence[Any]

    # Names in the twin that serve features which the sample lacks, with their values in this race.
    # An attribute is written as ".ndim", and a string as "'xpu'".
    lacks: Mapping[str, object] = field(default_factory=dict)

    # The most that either side's relative Frobenius error may be.
    tolerance: float = 1e-2

    # If so, `reference` also gets the outputs that it judges, to learn what was drawn.
    is_random: bool = False

    sweep: Sequence[Mapping[str, int]] = ()


def normal(*extents: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(extents, dtype=dtype)
