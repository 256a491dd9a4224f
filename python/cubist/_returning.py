"""A kernel as a function that allocates its outputs and returns them. torch.compile traces this."""

import inspect
from collections.abc import Callable
from typing import Any

from ._errors import InputError
from ._kernel import REQUIRED, Kernel

Array = Any  # of any library
Maker = str | Callable[..., Array]


class Returning:
    """It takes the kernel's other arguments, and gives one output or a tuple of them."""

    def __init__(self, kernel: Kernel, makers: dict[str, Maker]) -> None:
        outputs = [each.name for each in kernel.parameters if each.access == "out"]
        if not makers or not set(makers) <= set(outputs):
            raise InputError(f"{kernel.name} can return its Out parameters: {', '.join(outputs)}")
        rest = [each for each in kernel.parameters if each.name not in makers]
        self._kernel = kernel
        self._makers = makers
        self._names = tuple(each.name for each in rest)
        self._defaults = {each.name: each.default for each in rest if each.default is not REQUIRED}
        self._usage = f"{kernel.name}({', '.join(self._names)})"
        self.__doc__ = f"{self._usage} -> {', '.join(makers)}\n\n{kernel.__doc__}"
        self._recipes = [self._recipe(output, maker) for output, maker in makers.items()]

    def __call__(self, /, *values: object, **named: object) -> Array:
        if len(values) > len(self._names):
            raise TypeError(f"{self._usage} takes {len(self._names)} arguments, not {len(values)}")
        placed = dict(zip(self._names, values, strict=False))
        for name in named:
            if name in placed or name in self._makers:
                raise TypeError(f"{self._usage} has '{name}' already")
        given = {**self._defaults, **placed, **named}
        for name in self._names:
            if name not in given:
                raise TypeError(f"{self._usage} needs '{name}'")

        made = {out: make(*[given[name] for name in needs]) for out, make, needs in self._recipes}
        self._kernel(**given, **made)
        results = tuple(made.values())
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        return f"<kernel {self._usage} -> {', '.join(self._makers)}>"

    def with_backward(self, backward: Callable[..., Any]) -> "Returning":
        """The same function with this derivative; see `cubist.with_backward`."""
        return Returning(self._kernel.with_backward(backward), self._makers)

    def _recipe(self, output: str, maker: Maker) -> tuple[str, Callable[..., Any], tuple[str, ...]]:
        """The output, the function that makes it, and the arguments which that takes."""
        needs = (maker,) if isinstance(maker, str) else tuple(inspect.signature(maker).parameters)
        for name in needs:
            if name not in self._names:
                raise InputError(f"'{output}' is made from '{name}', which {self._usage} lacks")
        return output, _empty_like if isinstance(maker, str) else maker, needs


def _empty_like(array: Array) -> Array:
    """Dense and row-major."""
    if hasattr(array, "new_empty"):
        return array.new_empty(array.shape)
    import numpy  # which hands an array of CuPy on to that library

    return numpy.empty_like(array, order="C")
