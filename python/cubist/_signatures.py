"""The Python function of each library operation, written from its description.

_operations.pyi has the same signatures, as `stub` gives them.
"""

import ctypes
import functools
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _native
from ._function import REQUIRED, Function, Parameter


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
            "choice": f"Literal[{', '.join(map(_spelt, self.choices))}]",
            "integers": "int | Sequence[int]",
        }[self.kind]
        return f"{annotation} | None" if self.default is None else annotation


class Operation(Function):
    """Its parameters are its operands, its settings and `out_dtype`."""

    allocates = True

    def __init__(self, native: _native.Operation) -> None:
        name, self.summary, operands, settings = native.describe()
        self.infer = native.infer
        self.call_plainly = native.call_plainly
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


def _spelt(value: object) -> str:
    if isinstance(value, float):  # the shortest digits that give this f32
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        single = ctypes.c_float(value).value
        return repr(next(each for each in shorter if ctypes.c_float(each).value == single))
    return f'"{value}"' if isinstance(value, str) else repr(value)


def _head(operation: Operation, extras: bool | None) -> str:
    """`extras` is whether the optional outputs are asked for; None to allow either."""
    required = [each.name for each in operation.parameters if each.default is REQUIRED]
    lines = [f"{name}: {'Array' if name == required[0] else 'DLPack'}" for name in required]
    lines.append("*")
    for name, access, default in operation.parameters:
        if access not in (None, "out") and default is None:
            lines.append(f"{name}: DLPack | None = None")
    lines += [f"{s.name}: {s.annotation()} = {_spelt(s.default)}" for s in operation.settings]
    for name in operation.outputs:
        if name not in operation.optional:
            lines.append(f"{name}: Array | None = None")
        else:
            kinds = {None: "bool | Array = False", False: "Literal[False] = False"}
            lines.append(f"{name}: {kinds.get(extras, 'Literal[True] | Array')}")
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
    return textwrap.indent('"""' + "\n".join(lines) + '\n"""', "    ")


# Filling in a dozen defaults would be a tenth of a warm call, so the extension gets just what was
# given. It leaves any call that is not plain to the function that has the real parameters.
_FUNCTIONS = """\
from __future__ import annotations
{head}
{docstring}
    return _operation.run(({values}), stream)

def _entry(*arrays, **named):
    compiler = sys.modules.get("torch.compiler")
    if compiler is None or not compiler.is_dynamo_compiling():
        result = _call_plainly(arrays, named)
        if result is not NotImplemented:
            return result
    return {name}(*arrays, **named)
"""


def python_function(operation: Operation) -> Callable[..., Any]:
    """It is Python, so that torch.compile can trace it."""
    source = _FUNCTIONS.format(
        name=operation.name,
        head=_head(operation, None),
        docstring=_docstring(operation),
        values=", ".join(parameter.name for parameter in operation.parameters),
    )
    # With a `__name__` among them, torch.compile would look for these in that module.
    scope: dict[str, Any] = {"sys": sys, "_operation": operation}
    scope["_call_plainly"] = operation.call_plainly
    exec(compile(source, f"<cubist.{operation.name}>", "exec"), scope)
    entry = functools.update_wrapper(scope["_entry"], scope[operation.name])
    entry.__module__ = "cubist"
    vars(entry)["_operation"] = operation
    return entry


operations = [Operation(native) for native in _native.operations]

_STUB_START = """\
# The output of cubist._signatures.stub(), from the descriptions of the operations.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

class DLPack(Protocol):
    def __dlpack_device__(self, /) -> Any: ...

Array = TypeVar("Array", bound=DLPack)
"""


def stub() -> str:
    names = "".join(f"    {_spelt(operation.name)},\n" for operation in operations)
    parts = [_STUB_START, f"__all__ = [\n{names}]\n"]
    for operation in operations:
        if set(operation.outputs) & set(operation.optional):
            heads = [f"@overload\n{_head(operation, extras)}" for extras in (False, True)]
        else:
            heads = [_head(operation, None)]
        parts += [f"{head}\n{_docstring(operation)}\n" for head in heads]
    return "\n".join(parts)
