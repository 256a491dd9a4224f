"""Races one sample, in this process."""

import argparse
import functools
import importlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from race import lines, measure
from race.case import Case, Tensors
from race.kernel import SampleKernel
from race.report import Row

_SAMPLES = Path(__file__).resolve().parents[2] / "samples/tiles"
_CONTENDER = 2  # how many times slower than the best the autotuner may find a config that races


def interpret_triton() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice

    # The interpreter has no libdevice, from which Liger takes this.
    libdevice.rsqrt = lambda x: 1 / tl.sqrt(x)


def prepare(device: str, bench: Callable[..., object]) -> None:
    """Triton's autotuner will time configs with `bench`, and keep no choice on disk."""
    from triton.runtime.autotuner import Autotuner

    Autotuner.do_bench = staticmethod(bench)
    Autotuner.check_disk_cache = lambda _self, _key, _configs, tune: tune()
    torch.set_default_device(device)


def case_of(name: str) -> Case:
    with torch.device("cpu"):
        case: Case = importlib.import_module(f"race.cases.{name}").CASE
    return case


def inputs_of(case: Case, shape: Mapping[str, int]) -> Tensors:
    torch.manual_seed(1)
    return case.inputs(**shape)


def blank(name: str) -> Row:
    fields = ("shape", "card", "peer", "lines", "peer_lines", "us", "peer_us", "ratio")
    return {"name": name} | dict.fromkeys(fields)


def _source_of(part: Any) -> str:  # noqa: ANN401
    while not isinstance(part, FunctionType | ModuleType):
        part = part.fn  # inside Triton's decorators
    return inspect.getsource(part)


def _runners_up(case: Case) -> Iterator[measure.Side]:
    """A twin of twins/ with its other good configs, since the autotuner does not time as we do."""

    def run(tuner: Any, config: object, *inputs: torch.Tensor) -> Tensors:  # noqa: ANN401
        every, tuner.configs = tuner.configs, [config]
        outputs = case.twin(*inputs)
        tuner.configs = every
        return outputs

    for module in filter(inspect.ismodule, case.twin_source):
        for tuner in vars(module).values():
            timings = getattr(tuner, "configs_timings", {})
            for config, times in timings.items():
                best = timings[tuner.best_config]
                if times is not best and times[0] < _CONTENDER * best[0]:
                    yield functools.partial(run, tuner, config)


def _measure(case: Case, kernel: SampleKernel, row: Row, options: argparse.Namespace) -> None:
    inputs = inputs_of(case, row["shape"])
    judge = measure.Judge(case, inputs)
    sides: dict[str, measure.Side] = {"us": functools.partial(case.ours, kernel)}
    ours, twin = judge.errors_of(sides["us"]), judge.errors_of(case.twin)
    row["error"], row["peer_error"] = (max(e.frobenius for e in side) for side in (ours, twin))
    judge.compare(ours, twin)

    for settings in case.sweep if options.sweep else ():
        label = ",".join(f"{name}={value}" for name, value in settings.items())
        side = functools.partial(case.ours, replace(kernel, settings=settings))
        try:
            judge.compare(judge.errors_of(side), twin)
            sides[label] = side
        except (RuntimeError, ValueError) as error:
            row.setdefault("notes", []).append(f"{label}: {error}")

    if not options.simulate:
        every = [*sides.values(), case.twin, *_runners_up(case)]
        times = [round(us, 2) for us in measure.times_of(every, inputs, options.seconds)]
        row["us"], row["peer_us"] = times[0], min(times[len(sides) :])
        row["ratio"] = round(row["peer_us"] / row["us"], 3)
        if len(sides) > 1:
            row["sweep"] = dict(list(zip(sides, times, strict=False))[1:])


def race(kernel: SampleKernel, options: argparse.Namespace) -> Iterator[Row]:
    case = case_of(kernel.name)
    common = blank(kernel.name) | {
        "card": "simulator" if options.simulate else torch.cuda.get_device_name(),
        "peer": case.peer,
        "lines": lines.count_cpp((_SAMPLES / f"{kernel.name}.cppm").read_text()),
        "peer_lines": lines.count_python("\n".join(map(_source_of, case.twin_source)), case.lacks),
    }
    for shape in [case.small_shape] if options.simulate else case.shapes:
        row = common | {"shape": dict(shape)}
        try:
            _measure(case, kernel, row, options)
        except Exception as error:
            traceback.print_exc(limit=-4)
            row["failed"] = f"{type(error).__name__}: {error}"
        yield row
