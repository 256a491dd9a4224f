"""Calls that record a derivative from `with_backward`. torch.compile traces all of this."""

from typing import Any

import torch

from ._function import Values


def differentiate(function: Any, values: Values, recorded: list[str]) -> Any:
    """`recorded` names the tensors that need a gradient."""
    named = {each.name: value for each, value in zip(function.parameters, values, strict=True)}
    function.backward.check(function.name, named)
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    constants = {name: value for name, value in named.items() if name not in tensors}
    if function.allocates:
        outputs = function.results_of(values)
    else:
        outputs = [p.name for p in function.parameters if p.access != "in" and p.name in tensors]
    # Autograd follows a write in place only for a sole output, and torch.compile does not at all.
    # Any other kernel writes to copies.
    is_in_place = not (function.allocates or len(outputs) > 1 or torch.compiler.is_compiling())

    names = tuple(tensors)
    call = (function, constants, names, tuple(outputs), tuple(recorded), is_in_place)
    distinct: list[torch.Tensor] = []  # torch.compile refuses a tensor that is passed twice
    for tensor in tensors.values():
        is_repeated = torch.compiler.is_compiling() and any([tensor is each for each in distinct])
        distinct.append(tensor.view_as(tensor) if is_repeated else tensor)
    results = _Recorded.apply(call, *distinct)
    if function.allocates:
        return results[0] if len(results) == 1 else results
    if not is_in_place:
        for name, result in zip(outputs, results, strict=True):
            tensors[name].copy_(result)
    return None


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


# Inductor 2.11 drops a plain clone of a slice that is then changed in place, and so reads from the
# start of the slice's base (pytorch/pytorch#197489). It cannot see into an operator.
_copy = torch.library.custom_op("cubist::_copy", _clone, mutates_args=())
_copy.register_fake(_clone)


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        function, constants, names, outputs, _, is_in_place = call
        named = dict(zip(names, tensors, strict=True))
        accesses = {parameter.name: parameter.access for parameter in function.parameters}

        # The backward gets an input as it was before the call, and an output as it is after.
        saved = {}
        for name in function.backward.arguments:
            if name in named and accesses[name] != "out":
                is_overwritten = accesses[name] == "in_out" or (
                    is_in_place and any(_shares_memory(named[name], named[out]) for out in outputs)
                )
                saved[name] = named[name].clone() if is_overwritten else named[name]
        ctx.call = call

        if is_in_place:
            ctx.mark_dirty(*[named[name] for name in outputs])
        elif not function.allocates:
            for name in outputs:
                named[name] = (_copy if accesses[name] == "in_out" else torch.clone)(named[name])
        values = {**constants, **named}
        results = function.run(tuple(values[name] for name in accesses), None)
        if function.allocates:
            results = results if isinstance(results, tuple) else (results,)
            named.update(zip(outputs, results, strict=True))

        for name in function.backward.arguments:
            if name in outputs and accesses[name] == "out":
                saved[name] = named[name]
        ctx.layouts = {name: (x.shape, x.dtype, x.device) for name, x in named.items()}
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.saved_names = tuple(saved)
        ctx.save_for_backward(*saved.values())
        return tuple(named[name] for name in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        function, constants, names, outputs, recorded, _ = ctx.call
        backward = function.backward
        accesses = {parameter.name: parameter.access for parameter in function.parameters}
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        arguments = {name: saved.get(name, constants.get(name)) for name in backward.arguments}

        def zeros(name: str) -> torch.Tensor | None:
            if name not in ctx.layouts:
                return None
            shape, dtype, device = ctx.layouts[name]
            return torch.zeros(shape, dtype=dtype, device=device)

        incoming = dict(zip(outputs, gradients, strict=True))
        for name, gradient in incoming.items():
            if name not in backward.incoming and gradient is not None:
                reason = f"{backward.name} takes no grad_{name}, so the loss cannot use '{name}'"
                if not torch.compiler.is_compiling():
                    raise RuntimeError(reason)
                # A compiled graph gives an unused output zeros.
                torch._assert_async((gradient == 0).all(), reason)
        for name in backward.incoming:
            gradient = incoming.get(name)
            arguments[f"grad_{name}"] = zeros(name) if gradient is None else gradient.contiguous()

        if backward.is_kernel:
            found = {}
            for name in backward.outgoing:
                found[name] = _copy(arguments[f"grad_{name}"]) if name in incoming else zeros(name)
                arguments[f"grad_{name}"] = found[name]
            backward.function(**arguments)
        else:
            returned = backward.function(**arguments)
            read = [name for name in names if accesses[name] != "out"]
            each = returned if isinstance(returned, tuple | list) else (returned,)
            found = dict(zip(read, each, strict=False))

        for name in recorded:
            if accesses[name] != "out" and found.get(name) is None:
                raise RuntimeError(
                    f"'{name}' needs a gradient, but {backward.name}, the backward of "
                    f"{function.name}, gives none; add it, or pass {name}.detach()"
                )
        return (None, *[found.get(name) if name in recorded else None for name in names])
