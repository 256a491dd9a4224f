"""Cubist's operations as PyTorch's custom operators, `torch.ops.cubist.*`.

They are registered by importing this, which happens by itself when Cubist first meets PyTorch.
An eager call comes here only if autograd or a tracer has to see it.
"""

import enum
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from ._autograd import differentiate
from ._dtypes import COMMON_NAMES, name_of, plain_number
from ._errors import InputError
from ._function import REQUIRED, Function, Parameter, Values, functions
from ._shapes import symbolic_outputs
from ._signatures import Operation, operations

__all__: list[str] = []

_SCHEMA_TYPES = {
    "flag": "bool",
    "integer": "int",
    "real": "float",
    "choice": "str",
    "integers": "int[]",
}


def dispatch(function: Function, values: Values) -> Any:
    """Make the call through operators. torch.compile traces this."""
    recorded, devices = [], []
    is_writing = not function.allocates
    for parameter, value in zip(function.parameters, values, strict=True):
        if isinstance(value, torch.Tensor) and parameter.access is not None:
            _refuse_tangent(function, parameter.name, value)
            if not torch.compiler.is_dynamo_compiling():
                _refuse_special(function, parameter, value)
            devices.append((parameter.name, value.device))
            is_writing = is_writing or parameter.access != "in"
            if value.requires_grad and torch.is_grad_enabled():
                recorded.append(parameter.name)
        elif parameter.access is not None and not _is_absent(function, parameter, value):
            if torch.compiler.is_dynamo_compiling():  # such a call runs between two graphs
                return torch.compiler.disable(function.run)(values, None)
            raise TypeError(
                f"{function.name}: '{parameter.name}' is a {type(value).__name__}, but a call that "
                "PyTorch records or traces takes only tensors"
            )

    for name, device in devices:
        if device != devices[0][1]:
            raise InputError(
                f"{function.name}: '{name}' is on {device}, but '{devices[0][0]}' is on "
                f"{devices[0][1]}; a call's arrays must share a device"
            )

    if recorded and function.allocates and is_writing:
        raise RuntimeError(
            f"{function.name} cannot record the gradient of '{recorded[0]}' when it is given an "
            "output; use its result, or call it under torch.no_grad()"
        )
    if recorded and function.backward is not None:
        return differentiate(function, values, recorded)
    if recorded and is_writing:
        raise RuntimeError(_no_derivative(function.name, recorded[0]))
    if not isinstance(function, Operation):
        _launch(function, values)
        return None
    results = _write_results(function, values) if is_writing else _results(function, values)
    return results[0] if len(results) == 1 else tuple(results)


def _is_absent(function: Function, parameter: Parameter, value: object) -> bool:
    if not function.allocates:
        return value is None
    is_flag = isinstance(value, bool) and parameter.access == "out"
    return parameter.default is not REQUIRED and (value is None or is_flag)


def _no_derivative(function: str, name: str) -> str:
    return (
        f"{function} has no derivative, so '{name}' would get no gradient; give it one by "
        "cubist.with_backward, or call it under torch.no_grad()"
    )


def _refuse_tangent(function: Function, name: str, tensor: torch.Tensor) -> None:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"{function.name} has no forward-mode derivative, which '{name}' needs")


def _refuse_special(function: Function, parameter: Parameter, tensor: torch.Tensor) -> None:
    """PyTorch would refuse these too, in words about its own insides."""
    name, is_written = parameter.name, parameter.access != "in"
    if is_written and tensor.is_neg():
        raise InputError(
            f"{function.name} writes '{name}', but that is a negated view, such as the imaginary "
            f"part of a conjugate; pass {name}.resolve_neg(), which is a copy"
        )
    if (
        _functorch.is_gradtrackingtensor(tensor)
        and tensor.requires_grad
        and torch.is_grad_enabled()
    ):
        raise RuntimeError(
            f"{function.name} cannot be differentiated by torch.func; use torch.autograd.grad"
        )
    if _functorch.is_batchedtensor(tensor) and (is_written or not function.allocates):
        raise RuntimeError(
            f"{function.name} cannot write a tensor under torch.vmap; call it in a loop, or on "
            "the whole batch"
        )


# A library operation is a functional operator of its own.


def _results(operation: Operation, values: Values) -> list[torch.Tensor]:
    lengths = {each.name: each.length for each in operation.settings if each.kind == "integers"}
    wanted = operation.results_of(values)
    arguments: list[object] = []
    for (name, access, _), value in zip(operation.parameters, values, strict=True):
        if access == "out":
            if name in operation.optional:
                arguments.append(name in wanted)
        elif name == "out_dtype" and value is not None:
            arguments.append(getattr(torch, COMMON_NAMES[name_of(value)]))
        elif name in lengths and isinstance(value, int):
            arguments.append([value] * lengths[name])
        else:
            arguments.append(value)
    results = getattr(torch.ops.cubist, operation.name)(*arguments)
    return [results] if isinstance(results, torch.Tensor) else list(results)


def _write_results(operation: Operation, values: Values) -> list[torch.Tensor]:
    named = {each.name: value for each, value in zip(operation.parameters, values, strict=True)}
    names = operation.results_of(values)
    if not all(isinstance(named[name], torch.Tensor) for name in names):
        # Only their layouts are used, so a compiled graph does not compute them.
        for name, like in zip(names, _results(operation, values), strict=True):
            if not isinstance(named[name], torch.Tensor):
                named[name] = torch.empty_like(like)
    _launch(operation, tuple(named.values()))
    return [named[name] for name in names]


def _schema(operation: Operation) -> str:
    kinds = {setting.name: _SCHEMA_TYPES[setting.kind] for setting in operation.settings}
    kinds["out_dtype"] = "ScalarType"
    parameters = []
    for name, access, default in operation.parameters:
        if access == "out":
            parameters += [f"bool {name}=False"] if name in operation.optional else []
        elif default is REQUIRED:
            parameters.append(f"Tensor {name}")
        elif kinds.get(name) == "int" and default is not None:  # so that None is no axis
            parameters.append(f"int {name}={default}")
        else:
            parameters.append(f"{kinds.get(name, 'Tensor')}? {name}=None")
    if any(name in operation.optional for name in operation.outputs):
        results = "Tensor[]"
    else:
        results = f"({', '.join('Tensor' for _ in operation.outputs)})"
    return f"({', '.join(parameters)}) -> {results}"


def _register(operation: Operation) -> None:
    schema = _schema(operation)
    required = set(operation.outputs) - set(operation.optional)
    names = [each.name for each in operation.parameters if each.name not in required]

    def values_of(arguments: Values) -> Values:
        named = dict(zip(names, arguments, strict=False))  # trailing defaults are left out
        return tuple(named.get(parameter.name) for parameter in operation.parameters)

    def returned(results: Any) -> Any:
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        if schema.endswith("[]"):
            return results
        return results[0] if len(results) == 1 else tuple(results)

    def run(*arguments: Any) -> Any:
        return returned(operation.launch(values_of(arguments), True))

    def trace(*arguments: Any) -> Any:
        outputs = symbolic_outputs(operation, values_of(arguments))
        return returned(arguments[0].new_empty(shape, dtype=dtype) for dtype, shape in outputs)

    def remember(ctx: Any, inputs: Values, output: object) -> None:
        ctx.layouts = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]

    def refuse(ctx: Any, *gradients: Any) -> Values:
        gradient = gradients[0][0] if isinstance(gradients[0], list) else gradients[0]
        return tuple(
            _missing_gradient(gradient, _no_derivative(operation.name, name), *layout)
            if is_needed
            else None
            for name, layout, is_needed in zip(
                names, ctx.layouts, ctx.needs_input_grad, strict=False
            )
        )

    operator = torch.library.custom_op(
        f"cubist::{operation.name}", run, mutates_args=(), schema=schema
    )
    operator.register_fake(trace)
    operator.register_autograd(refuse, setup_context=remember)


def _raise(
    gradient: torch.Tensor, reason: str, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    """An operator, so that only running a backward pass raises, and compiling one does not."""
    raise RuntimeError(reason)


_missing_gradient = torch.library.custom_op("cubist::_missing_gradient", _raise, mutates_args=())
_missing_gradient.register_fake(
    lambda gradient, reason, shape, dtype: gradient.new_empty(shape, dtype=dtype)
)
for _operation in operations:
    _register(_operation)


# A call that writes its caller's tensors is one operator for all functions, so that a kernel needs
# no registration. Its values travel in a list for each type, and `form` has a letter for each.


def _launch(function: Function, values: Values) -> None:
    lists: dict[str, list[Any]] = {"r": [], "w": [], "i": [], "f": [], "s": []}
    form = ""
    for parameter, value in zip(function.parameters, values, strict=True):
        form += _pack(value, parameter.access, lists)
    torch.ops.cubist._launch(function.key, form, *lists.values())


def _pack(value: Any, access: str | None, lists: dict[str, list[Any]]) -> str:
    if value is None or isinstance(value, bool):
        return "-" if value is None else "1" if value else "0"
    if isinstance(value, tuple | list):
        return "(" + "".join([_pack(each, None, lists) for each in value]) + ")"
    if isinstance(value, enum.Enum) and not isinstance(value, int):
        return _pack(value.name, None, lists)
    if isinstance(value, int) and value >= 2**63:
        lists["i"].append(value - 2**64)
        return "u"
    if isinstance(value, torch.Tensor):
        letter = "w" if access in ("out", "in_out") else "r"
    elif isinstance(value, int | torch.SymInt):
        letter = "i"
    elif isinstance(value, float | torch.SymFloat):
        letter = "f"
    elif isinstance(value, str):
        letter = "s"
    else:
        number = None if isinstance(value, torch.dtype) else plain_number(value)
        return _pack(name_of(value) if number is None else number, None, lists)
    lists[letter].append(value)
    return letter


def _unpack(function: str, form: str, *lists: list[Any]) -> None:
    left = {letter: iter(each) for letter, each in zip("rwifs", lists, strict=True)}
    constants = {"-": None, "0": False, "1": True}
    open_lists: list[list[Any]] = [[]]
    for letter in form:
        if letter == "(":
            open_lists.append([])
        elif letter == ")":
            closed = tuple(open_lists.pop())
            open_lists[-1].append(closed)
        elif letter == "u":
            open_lists[-1].append(next(left["i"]) + 2**64)
        else:
            open_lists[-1].append(next(left[letter]) if letter in left else constants[letter])
    functions[function].launch(tuple(open_lists[0]), True)


torch.library.custom_op(
    "cubist::_launch",
    _unpack,
    mutates_args=["written"],
    schema="(str function, str form, Tensor[] read, Tensor(a!)[] written, SymInt[] integers, "
    "float[] reals, str[] words) -> ()",
).register_fake(lambda *arguments: None)
