"""The symbolic shapes of an operation's outputs, for torch.compile.

An operation's check takes only numbers. So each symbolic extent is varied, together with the fewest
others that must stay equal to it. An output's extent that follows it is that symbol. If an output
changes in another way, as a convolution's does with the height, the symbol is fixed to its value.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ._dtypes import COMMON_NAMES
from ._errors import InputError
from ._function import Values
from ._signatures import Operation

Axis = tuple[int, int]  # an array's place among the values or the outputs, and one of its axes
Extents = dict[Axis, Any]

_TYPICAL = 64  # stands for an extent that depends on a tensor's contents


def symbolic_outputs(operation: Operation, values: Values) -> list[tuple[torch.dtype, list[Any]]]:
    tensors = {place: x for place, x in enumerate(values) if isinstance(x, torch.Tensor)}
    symbols = {(place, axis): n for place, x in tensors.items() for axis, n in enumerate(x.shape)}
    numbers = {axis: _hint(extent) for axis, extent in symbols.items()}

    def infer(extents: Extents) -> list[tuple[str, tuple[int, ...]]]:
        layouts = list(values)
        for place, x in tensors.items():
            layouts[place] = (x.dtype, [extents[place, axis] for axis in range(x.dim())])
        return operation.infer(tuple(layouts))

    def changes(group: tuple[Axis, ...]) -> Iterator[dict[Axis, bool]]:
        """For each other value that the group may take: whether each changed extent equals it."""
        value = numbers[group[0]]
        for other in {64 * value, 2 * value, value + 1, value - 1, value // 2} - {value, 1, 0, -1}:
            try:
                varied = _extents_of(infer(numbers | dict.fromkeys(group, other)))
            except InputError:
                continue
            yield {
                axis: (before[axis], extent) == (value, other)
                for axis, extent in varied.items()
                if extent != before[axis]
            }

    outputs = infer(numbers)
    before = _extents_of(outputs)
    results: Extents = dict(before)
    for axis, symbol in symbols.items():
        if isinstance(symbol, int):
            continue
        peers = [each for each in numbers if each != axis and numbers[each] == numbers[axis]]
        groups = (
            (axis, *others)
            for count in range(len(peers) + 1)
            for others in itertools.combinations(peers, count)
        )
        seen = next(filter(None, (list(changes(group)) for group in groups)), [])
        if seen and all(each == seen[0] and all(each.values()) for each in seen):
            results.update(dict.fromkeys(seen[0], symbol))
        else:
            int(symbol)  # which makes PyTorch guard on its value

    return [
        (getattr(torch, COMMON_NAMES[dtype]), [results[place, i] for i in range(len(shape))])
        for place, (dtype, shape) in enumerate(outputs)
    ]


def _hint(extent: Any) -> int:
    hint = extent if isinstance(extent, int) else extent.node.hint
    return _TYPICAL if hint is None else int(hint)


def _extents_of(outputs: list[tuple[str, tuple[int, ...]]]) -> Extents:
    return {
        (place, axis): extent
        for place, (_, shape) in enumerate(outputs)
        for axis, extent in enumerate(shape)
    }
