"""The Python function of each library operation, written from its description.

_operations.pyi has the same signatures, as `stub` gives them.
"""

import ctypes
import functools
import sys
import textwrap
from typing import Any, NamedTuple, NoReturn

from . import _native
from ._entry import Entry, traceable
from ._errors import InputError
from ._function import REQUIRED, Function, Parameter

_MANUAL = "share/doc/cubist/docs/reference"
_PAGES = {"matmul": "matmul", "attention": "attention", "conv2d": "convolution"}
_UNLIKE_PYTORCH = {
    "attention": "With `causal`, the last query sees every key, where PyTorch's `is_causal` aligns "
    "the first query with the first key. So they differ unless Sq = Sk.",
    "rms_norm": "PyTorch's default `eps` is another: the epsilon of the element type.",
}


class Setting(NamedTuple):
    name: str
    help: str
    kind: str
    length: int  # of a list of integers
    choices: tuple[str, ...]
    default: Any

    def annotation(self) -> str:
        annotation = {
            "flag": "bool",
            "integer": "int",
            "real": "float",
            "choice": f"Literal[{', '.join(map(spelt, self.choices))}]",
            "integers": "int | Sequence[int]",
        }[self.kind]
        return f"{annotation} | None" if self.default is None else annotation


class Operation(Function):
    """Its parameters are its operands, its settings and `out_dtype`."""

    allocates = True

    def __init__(self, native: _native.Operation) -> None:
        name, self.summary, operands, settings = native.describe()
        self.infer = native.infer
        self.shortcut = native.shortcut()
        self.settings = tuple(Setting(*setting) for setting in settings)
        self.optional = tuple(operand for operand, _, is_optional in operands if is_optional)
        parameters = [
            Parameter(operand, access, None if is_optional or access == "out" else REQUIRED)
            for operand, access, is_optional in operands
        ]
        parameters += [Parameter(setting.name, None, setting.default) for setting in self.settings]
        super().__init__(name, [*parameters, Parameter("out_dtype", None, None)], native.call)
        self.outputs = tuple(each.name for each in self.parameters if each.access == "out")

    def results_of(self, values: tuple[Any, ...]) -> list[str]:
        """The names of the outputs that this call returns."""
        return [
            parameter.name
            for parameter, value in zip(self.parameters, values, strict=True)
            if parameter.access == "out"
            and (parameter.name not in self.optional or (value is not None and value is not False))
        ]

    def refuse_none(self, name: str) -> NoReturn:
        default = next(setting.default for setting in self.settings if setting.name == name)
        remedy = "; for all axes, pass x.reshape(-1)" if name == "axis" else ""
        raise InputError(
            f"{self.name}'s {name} cannot be None; leave it out for its default, {spelt(default)}"
            + remedy
        )


def spelt(value: object) -> str:
    if isinstance(value, float):  # the shortest digits that give this f32
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        single = ctypes.c_float(value).value
        if single == value:
            return repr(next(each for each in shorter if ctypes.c_float(each).value == single))
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _head(operation: Operation, extras: bool | None) -> str:
    """`extras` is whether the optional outputs are asked for; None to allow either."""
    required = [each.name for each in operation.parameters if each.default is REQUIRED]
    lines = [f"{name}: DLPack" for name in required]
    lines.append("*")
    for name, access, default in operation.parameters:
        if access not in (None, "out") and default is None:
            lines.append(f"{name}: DLPack | None = None")
    lines += [f"{s.name}: {s.annotation()} = {spelt(s.default)}" for s in operation.settings]
    for name in operation.outputs:
        if name not in operation.optional:
            lines.append(f"{name}: DLPack | None = None")
        else:
            kinds = {None: "bool | DLPack = False", False: "Literal[False] = False"}
            lines.append(f"{name}: {kinds.get(extras, 'Literal[True] | DLPack')}")
    lines += ["out_dtype: object = None", "stream: object = None"]

    count = sum(extras or name not in operation.optional for name in operation.outputs)
    result = "Array" if count == 1 else f"tuple[{', '.join(['Array'] * count)}]"
    if extras is None and count < len(operation.outputs):
        result += " | tuple[Array, ...]"
    return "".join([f"def {operation.name}(\n", *(f"    {x},\n" for x in lines), f") -> {result}:"])


def _docstring(operation: Operation) -> str:
    helps = {setting.name: f"{setting.help}." for setting in operation.settings if setting.help}
    for name in operation.outputs:
        helps[name] = (
            "True to return this too, or an array to write it to."
            if name in operation.optional
            else "An array to write this result to. Without one, a new array is returned."
        )
    helps["out_dtype"] = f"The element type of a new `{operation.outputs[0]}`."
    helps["stream"] = "The CUDA stream to use in place of the current one."
    lines = [f"{operation.summary}.", "", "Args:"]
    lines += [f"    {name}: {words}" for name, words in helps.items()]
    if len(operation.outputs) > 1:
        lines += ["", "Returns:", f"    {', then '.join(operation.outputs)}."]
    page = f"{_MANUAL}/{_PAGES.get(operation.name, 'memory-kernels')}.md"
    notes = [_UNLIKE_PYTORCH[operation.name]] if operation.name in _UNLIKE_PYTORCH else []
    notes.append(f"The operands' shapes and types are in this package's _package/{page}.")
    for note in notes:
        lines += ["", *textwrap.wrap(note, 96, break_on_hyphens=False)]
    return textwrap.indent('"""' + "\n".join(lines) + '\n"""', "    ")


def _no_such_axis(operation: str, keyword: str, has_axis: bool) -> str:
    start = f"{operation}() got an unexpected keyword argument '{keyword}'; "
    if has_axis:
        return start + "it is called 'axis'"
    if operation == "sum":
        return start + "use cubist.reduce(x, axis=...)"
    return start + "its axes are fixed, so pass a view such as x.swapaxes(axis, -1)"


@traceable
class OperationFunction(Entry):
    """It wraps a Python function that has the operation's real parameters."""

    def __init__(self, operation: Operation) -> None:
        values = ", ".join(parameter.name for parameter in operation.parameters)
        checks = "".join(
            f"    if {each.name} is None:\n        _operation.refuse_none({each.name!r})\n"
            for each in operation.settings
            if each.default is not None
        )
        source = (
            f"from __future__ import annotations\n{_head(operation, None)}\n"
            f"{_docstring(operation)}\n{checks}    return _operation.run(({values}), stream)\n"
        )
        # With a `__name__` among these globals, torch.compile would look for them in that module.
        scope: dict[str, Any] = {"_operation": operation}
        exec(compile(source, f"<cubist.{operation.name}>", "exec"), scope)
        self._operation = operation
        self._names = tuple(parameter.name for parameter in operation.parameters)
        self._function = functools.update_wrapper(self, scope[operation.name]).__wrapped__
        self.__module__ = "cubist"
        # help() shows the signature only of a real function.
        usage = _head(operation, None).removeprefix("def ").removesuffix(":")
        self.__doc__ = f"{usage}\n\n{textwrap.dedent(_docstring(operation)).strip(chr(34))}"
        self.take_shortcut(operation.shortcut)

    def _call(self, /, *values: object, **named: object) -> object:
        for name in ("dim", "axis"):
            if name in named and name not in self._names:
                raise TypeError(_no_such_axis(self._operation.name, name, "axis" in self._names))
        return self._function(*values, **named)

    def __repr__(self) -> str:
        return f"<function cubist.{self._operation.name}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        name, backward = self._operation.name, self._operation.backward
        if backward is None:
            return name
        package = sys.modules["cubist"]
        return package.with_backward, (getattr(package, name), backward.function)


operations = [Operation(native) for native in _native.operations]

_STUB_START = """\
# The output of cubist._signatures.stub(), from the descriptions of the operations.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, overload

class DLPack(Protocol):
    def __dlpack_device__(self, /) -> Any: ...

# A result is of the first array's library, but need not have its element type or its subclass.
Array: TypeAlias = Any
"""


def stub() -> str:
    names = "".join(f"    {spelt(operation.name)},\n" for operation in operations)
    parts = [_STUB_START, f"__all__ = [\n{names}]\n"]
    for operation in operations:
        if set(operation.outputs) & set(operation.optional):
            heads = [f"@overload\n{_head(operation, extras)}" for extras in (False, True)]
        else:
            heads = [_head(operation, None)]
        parts += [f"{head}\n{_docstring(operation)}\n" for head in heads]
    return "\n".join(parts)
