"""Checks and times one row: a sample and its twin at one shape."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from race.case import Case, Tensors

Side = Callable[..., Tensors]

_ROTATED_BYTES = 192 << 20  # three times L2
_LEAST_GRAPH_US = 1000
_LEAST_ROUNDS = 15
_F32_NOISE = 1e-5  # relative errors under this come from the order of sums, and are not compared


@dataclass(frozen=True)
class Error:
    frobenius: float  # over the exact output's norm
    worst: float  # of one element, over the exact output's largest


class _Poison(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Fills new tensors with NaN or -1, so that an element that a kernel misses shows."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        _types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and "empty" in function.__name__:
            result.fill_(math.nan if result.is_floating_point() else -result.dtype.is_signed)
        return result


def _error(result: torch.Tensor, exact: torch.Tensor) -> Error:
    if result.shape != exact.shape:
        raise ValueError(f"an output is {list(result.shape)}, not {list(exact.shape)}")
    if not exact.is_floating_point():
        return (
            Error(0, 0) if torch.equal(result.long(), exact.long()) else Error(math.inf, math.inf)
        )
    miss = result - exact
    return Error(*((miss.norm(order) / exact.norm(order)).item() for order in (2, math.inf)))


class Judge:
    def __init__(self, case: Case, inputs: Tensors) -> None:
        self.case = case
        self.inputs = inputs
        self.exact = None if case.is_random else case.reference(*inputs)

    def errors_of(self, side: Side) -> list[Error]:
        """One for each output."""
        with _Poison():
            found = side(*(tensor.clone() for tensor in self.inputs))
        exact = self.exact or self.case.reference(*self.inputs, *found)
        return [_error(*pair) for pair in zip(found, exact, strict=True)]

    def compare(self, ours: Sequence[Error], twin: Sequence[Error]) -> None:
        for index, (our, their) in enumerate(zip(ours, twin, strict=True)):
            if not their.frobenius <= self.case.tolerance:
                raise ValueError(f"the twin's output {index} is WRONG: {their}; ours has {our}")
            most = min(self.case.tolerance, max(1.5 * their.frobenius, _F32_NOISE))
            if not (our.frobenius <= most and our.worst <= max(3 * their.worst, _F32_NOISE)):
                raise ValueError(f"output {index} is WRONG: {our}, and the twin's has {their}")


class _Graph:
    """Calls of one side, which rotate over sets of inputs and of outputs."""

    def __init__(self, side: Side, sets: Sequence[Tensors], calls: int) -> None:
        self.calls = calls
        self.graph = torch.cuda.CUDAGraph()
        self.outputs = {}
        with torch.cuda.graph(self.graph):
            for call in range(calls):
                self.outputs[call % len(sets)] = side(*sets[call % len(sets)])

    def replay(self) -> Callable[[], float]:
        """Queues a replay. Once that is over, the result gives the microseconds of a call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self.graph.replay()
        end.record()
        return lambda: 1e3 * float(start.elapsed_time(end)) / self.calls


def _rounds(graphs: Sequence[_Graph], count: int) -> list[float]:
    """Medians. The first round is not timed, and keeps the GPU busy while the rest are queued."""
    rounds = [[graph.replay() for graph in graphs] for _ in range(count + 1)]
    torch.cuda.synchronize()
    return [statistics.median(read() for read in side) for side in zip(*rounds[1:], strict=True)]


def times_of(sides: Sequence[Side], inputs: Tensors, seconds: float) -> list[float]:
    """Microseconds for a call of each side, all of which have run before."""
    count = max(2, math.ceil(_ROTATED_BYTES / sum(tensor.nbytes for tensor in inputs)))
    sets = [tuple(tensor.clone() for tensor in inputs) for _ in range(count)]
    graphs = [_Graph(side, sets, count) for side in sides]
    rough = _rounds(graphs, 1)
    calls = count * math.ceil(_LEAST_GRAPH_US / (count * min(rough)))
    if calls > count:
        graphs.clear()
        graphs = [_Graph(side, sets, calls) for side in sides]
    rounds = max(_LEAST_ROUNDS, math.ceil(1e6 * seconds / (calls * sum(rough))))
    return _rounds(graphs, rounds)
