"""A kernel as Python calls it."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from ._backward import Backward
from ._entry import Entry
from ._function import REQUIRED, Function, Parameter, Values
from ._signatures import Operation, OperationFunction

__all__ = ["REQUIRED", "Kernel", "Parameter", "with_backward"]

Forward = TypeVar("Forward", bound=Callable[..., Any])


class Kernel(Function, Entry):
    """A kernel from `cubist.load`. It takes its C++ function's arguments, and returns nothing."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        launch: Callable[[Values, bool], Any],
        doc: str = "",
    ) -> None:
        super().__init__(name, parameters, launch)
        self.__name__ = name
        self.__doc__ = doc
        self._names = tuple(parameter.name for parameter in self.parameters)
        self._count = len(self.parameters)

    def _call(self, /, *values: object, **named: object) -> None:
        stream = None
        if named or len(values) != self._count:
            stream = None if "stream" in self._names else named.pop("stream", None)
            values = self._bound(values, named)
        self.run(values, stream)

    def __repr__(self) -> str:
        return f"<kernel {self._usage()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"the kernel {self.name} cannot be pickled; call cubist.load in each process, and "
            "save a model's state_dict()"
        )

    def with_backward(self, backward: Callable[..., Any]) -> "Kernel":
        """The same kernel with this derivative; see `cubist.with_backward`."""
        return with_backward(self, backward)

    def _usage(self) -> str:
        return f"{self.name}({', '.join(self._names)})"

    def _bound(self, given: Values, named: dict[str, object]) -> Values:
        if len(given) > self._count:
            raise TypeError(f"{self._usage()} takes {self._count} arguments, not {len(given)}")
        for name in named:
            if name not in self._names:
                raise TypeError(f"{self._usage()} has no parameter '{name}'")
            if name in self._names[: len(given)]:
                raise TypeError(f"{self._usage()} got '{name}' twice")
        values = list(given)
        for parameter in self.parameters[len(given) :]:
            if parameter.name not in named and parameter.default is REQUIRED:
                raise TypeError(f"{self._usage()} needs '{parameter.name}'")
            values.append(named.get(parameter.name, parameter.default))
        return tuple(values)


def with_backward(forward: Forward, backward: Callable[..., Any]) -> Forward:
    """A kernel or an operation that records `backward` as its derivative, for PyTorch's autograd.

    `forward` itself stays as it is. The parameters of `backward` are matched by name: `x` gets the
    forward's argument or result of that name, and `grad_out` the gradient of its output `out`.
    A kernel writes the gradient of `x` to its parameter `grad_x`, which starts as zeros.
    A Python function returns one gradient for each array that `forward` was given to read.
    A call that records a gradient may give only those options that `backward` takes.
    """
    if not isinstance(forward, Kernel) and hasattr(forward, "with_backward"):
        return cast(Forward, forward.with_backward(backward))  # it wraps a kernel
    function = forward if isinstance(forward, Kernel) else getattr(forward, "_operation", None)
    if not isinstance(function, Function):
        raise TypeError(f"{forward!r} is neither a loaded kernel nor one of Cubist's operations")
    if isinstance(backward, Kernel):
        parameters, takes_keywords = backward.parameters, False
    else:
        declared = inspect.signature(backward).parameters
        parameters = tuple(
            Parameter(name, None, REQUIRED if own.default is own.empty else own.default)
            for name, own in declared.items()
            if own.kind != own.VAR_KEYWORD
        )
        takes_keywords = len(parameters) < len(declared)
    twin: Any = copy.copy(function)
    twin.backward = Backward(function, backward, parameters, takes_keywords)
    return cast(Forward, OperationFunction(twin) if isinstance(twin, Operation) else twin)
