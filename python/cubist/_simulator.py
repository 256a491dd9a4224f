"""The simulator on which host arrays run."""

import contextlib
import contextvars
import operator
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from . import _native
from ._errors import IncompleteWarning, InputError


class Choice(NamedTuple):
    seed: int = 0
    arch: str = "sm_90a"
    sm_count: int = 4


_DEFAULT = Choice()
_chosen = contextvars.ContextVar("cubist.simulator", default=_DEFAULT)
current = _chosen.get


@contextlib.contextmanager
def simulator(
    *, seed: int | None = None, arch: str | None = None, sm_count: int | None = None
) -> Iterator[None]:
    """Choose how this thread's calls on host arrays are simulated, within a `with` statement.

    What is left out stays as it was.

    Args:
        seed: Picks the order in which warps run; the same seed replays it. At first 0.
        arch: The GPU to simulate, such as "sm_80". At first "sm_90a", which is an H100.
        sm_count: Its number of streaming multiprocessors. At first 4.
    """
    outer = current()
    choice = Choice(
        outer.seed if seed is None else operator.index(seed),
        outer.arch if arch is None else arch,
        outer.sm_count if sm_count is None else operator.index(sm_count),
    )
    if not 0 <= choice.seed < 2**64:
        raise InputError(f"a seed is from 0 to 2^64 - 1, not {seed}")
    if not 1 <= choice.sm_count <= 1024:
        raise InputError(f"the simulator has from 1 to 1024 SMs, not {sm_count}")
    if not isinstance(choice.arch, str):
        raise TypeError(f'arch is a name such as "sm_80", not {arch!r}')
    _native.check_target(choice.arch)
    token = _chosen.set(choice)
    try:
        yield
    finally:
        _chosen.reset(token)


def tell(printed: bytes, gaps: bytes) -> None:
    """Pass on what a kernel printed, and why its simulation was incomplete."""
    if printed:
        print(printed.decode(errors="replace"), end="")
    if gaps:
        warnings.warn(gaps.decode(errors="replace"), IncompleteWarning, stacklevel=3)
