"""A derivative, with its parameters matched to those of its forward function."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from ._function import REQUIRED, Function, Parameter


class Backward:
    def __init__(
        self,
        forward: Function,
        function: Callable[..., Any],
        parameters: Sequence[Parameter],
        takes_keywords: bool,
    ) -> None:
        self.function = function
        self.is_kernel = isinstance(function, Function)
        self.name: str = getattr(function, "__name__", repr(function))
        self.arguments: tuple[str, ...] = ()  # the forward's values that it takes
        self.incoming: tuple[str, ...] = ()  # the outputs whose gradients it takes
        self.outgoing: tuple[str, ...] = ()  # the inputs whose gradients a kernel writes

        accesses = {parameter.name: parameter.access for parameter in forward.parameters}
        for name, access, default in parameters:
            of = name.removeprefix("grad_")
            role = accesses.get(of) if name != of else None
            if name in accesses:
                if access in ("out", "in_out"):
                    raise TypeError(f"{self.name} writes '{name}', which belongs to {forward.name}")
                self.arguments += (name,)
            elif role is not None:
                self._add_gradient(forward.name, of, role, access)
            elif default is REQUIRED:
                names = [*accesses, *(f"grad_{each}" for each, own in accesses.items() if own)]
                raise TypeError(
                    f"{self.name} cannot be the backward of {forward.name}, since its parameter "
                    f"'{name}' is none of these: {', '.join(names)}"
                )
        if not self.incoming:
            outputs = [f"grad_{name}" for name, own in accesses.items() if own in ("out", "in_out")]
            raise TypeError(
                f"{self.name} cannot be the backward of {forward.name}, since it takes no gradient "
                f"of an output: {', '.join(outputs)}"
            )

        # The forward's options that it does not take, each with the one value that it is right for.
        self.assumed: dict[str, Any] = {
            name: None if default is REQUIRED else default
            for name, access, default in forward.parameters
            if (default is not REQUIRED or name in forward.optional)
            and access != "out"
            and not (forward.allocates and name == "out_dtype")
            and name not in (*self.arguments, *self.incoming, *self.outgoing)
        }
        if takes_keywords:
            self.arguments += tuple(self.assumed)
            self.assumed = {}

    def check(self, forward: str, values: dict[str, Any]) -> None:
        """Refuse a call whose derivative may depend on what the backward never sees."""
        for name, default in self.assumed.items():
            if not _is_same(values[name], default):
                raise RuntimeError(
                    f"{forward} was given '{name}', which its backward {self.name} does not take, "
                    f"so the gradient could be wrong; add a parameter '{name}' to {self.name}, or "
                    "make this call under torch.no_grad()"
                )

    def _add_gradient(self, forward: str, of: str, role: str, access: str | None) -> None:
        if self.is_kernel:
            allowed = {"in": ("out", "in_out"), "out": ("in",), "in_out": ("in_out",)}[role]
            if access not in allowed:
                verb = {"in": "write", "out": "only read", "in_out": "read and write"}[role]
                raise TypeError(f"as the backward of {forward}, {self.name} must {verb} grad_{of}")
        elif role == "in":
            raise TypeError(f"{self.name} must return the gradient of '{of}', not take it")
        if role != "in":
            self.incoming += (of,)
        if role != "out" and self.is_kernel:
            self.outgoing += (of,)


def _is_same(value: object, default: object) -> bool:
    if default is None or value is None:
        return value is default
    if isinstance(default, tuple):  # one number serves for all
        each = value if isinstance(value, tuple | list) else [value] * len(default)
        return tuple(each) == default
    if isinstance(default, float) and isinstance(value, float) and value != default:
        return abs(value - default) <= 2**-24 * abs(default)  # it may have been rounded to f32
    return bool((value.name if isinstance(value, enum.Enum) else value) == default)
