"""Warms the compilers' caches in parallel, then races each sample in a process of its own, so that
a fault or a hang costs only that sample's rows."""

import argparse
import contextlib
import functools
import importlib
import inspect
import itertools
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from race import lines, measure
from race.case import Case, Tensors
from race.kernel import SampleKernel
from race.report import Row

_SAMPLES = Path(__file__).resolve().parents[2] / "samples/tiles"
_SHAPES = 3
_SHARES = 4  # processes that divide the configs of one row

# This process never starts CUDA, so its children can be forked with PyTorch already imported.
_Process = multiprocessing.get_context("fork").Process


def _case(name: str, device: str, bench: Callable[..., Any] | None = None) -> Case:
    """Triton's autotuner will time configs with `bench`, and keep no choice on disk."""
    import triton.testing
    from triton.runtime.autotuner import Autotuner

    quick = functools.partial(triton.testing.do_bench, warmup=5, rep=25)
    Autotuner.do_bench = staticmethod(bench or quick)
    Autotuner.check_disk_cache = lambda _self, _key, _configs, tune: tune()
    case: Case = importlib.import_module(f"race.cases.{name}").CASE
    torch.set_default_device(device)
    return case


def _inputs(case: Case, shape: Mapping[str, int]) -> Tensors:
    torch.manual_seed(1)
    return case.inputs(**shape)


def _warm_up(kernel: SampleKernel, shape: int, share: int, sweeps: bool) -> None:
    """Compiles a share of a row's kernels. The race itself reports any that fail."""
    turns = itertools.count()

    def compile_only(launch: Callable[[], None], **_: object) -> list[float]:
        if next(turns) % _SHARES != share:
            return [math.inf]
        launch()
        return [0]

    with contextlib.suppress(Exception):
        case = _case(kernel.name, "cuda", compile_only)
        inputs = _inputs(case, case.shapes[shape])
        with contextlib.suppress(Exception):
            case.twin(*inputs)
        for settings in [{}, *(case.sweep if sweeps else ())][share::_SHARES]:
            with contextlib.suppress(Exception):
                case.ours(replace(kernel, settings=settings), *inputs)


def _run_in_parallel(jobs: list[Callable[[], None]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    running: list[multiprocessing.process.BaseProcess] = []
    while (jobs or running) and time.monotonic() < deadline:
        while jobs and len(running) < len(os.sched_getaffinity(0)):
            running.append(_Process(target=jobs.pop(0)))
            running[-1].start()
        wait([process.sentinel for process in running], deadline - time.monotonic())
        running = [process for process in running if process.is_alive()]
    for process in running:
        process.kill()
        process.join()


def _source_of(part: Any) -> str:  # noqa: ANN401
    while not isinstance(part, FunctionType | ModuleType):
        part = part.fn  # inside Triton's decorators
    return inspect.getsource(part)


def _measure(case: Case, kernel: SampleKernel, row: Row, options: argparse.Namespace) -> None:
    inputs = _inputs(case, row["shape"])
    sides: dict[str, measure.Side] = {"us": functools.partial(case.ours, kernel)}
    sides["peer_us"] = case.twin
    ours, twin = (measure.errors_of(case, side, inputs) for side in sides.values())
    row["error"], row["peer_error"] = (max(e.frobenius for e in side) for side in (ours, twin))
    measure.judge(case, ours, twin)

    for settings in case.sweep if options.sweep else ():
        label = ",".join(f"{name}={value}" for name, value in settings.items())
        side = functools.partial(case.ours, replace(kernel, settings=settings))
        try:
            measure.judge(case, measure.errors_of(case, side, inputs), twin)
            sides[label] = side
        except (RuntimeError, ValueError) as error:
            row.setdefault("notes", []).append(f"{label}: {error}")

    if not options.simulate:
        times = measure.times_of(sides, inputs, options.seconds)
        row["us"], row["peer_us"] = (round(times.pop(side), 2) for side in ("us", "peer_us"))
        row["ratio"] = round(row["peer_us"] / row["us"], 3)
        if times:
            row["sweep"] = {label: round(us, 2) for label, us in times.items()}


def _blank_row(name: str) -> Row:
    fields = ("shape", "card", "peer", "lines", "peer_lines", "us", "peer_us", "ratio")
    return {"name": name} | dict.fromkeys(fields)


def _interpret_triton() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice

    # The interpreter has no libdevice, from which Liger takes this.
    libdevice.rsqrt = lambda x: 1 / tl.sqrt(x)


def _race(kernel: SampleKernel, options: argparse.Namespace, results: Connection) -> None:
    if options.simulate:
        _interpret_triton()
        case = _case(kernel.name, "cpu", lambda *_, **__: [0])
    else:
        case = _case(kernel.name, "cuda")
    common = _blank_row(kernel.name) | {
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
        results.send(row)


def race_all(program: Path, options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        kernels = [SampleKernel(program, name, Path(folder)) for name in options.only]
        if not options.simulate:
            shares = itertools.product(range(_SHARES), range(_SHAPES), kernels)
            _run_in_parallel(
                [functools.partial(_warm_up, k, i, share, options.sweep) for share, i, k in shares],
                options.timeout,
            )
        for kernel in kernels:
            results, sender = multiprocessing.Pipe(duplex=False)
            process = _Process(target=_race, args=(kernel, options, sender))
            process.start()
            sender.close()
            deadline = time.monotonic() + options.timeout
            with contextlib.suppress(EOFError):
                while results.poll(max(0, deadline - time.monotonic())):
                    yield results.recv()
                process.kill()
            process.join()
            if process.exitcode:
                is_late = time.monotonic() >= deadline
                reason = "timed out" if is_late else f"ended with status {process.exitcode}"
                yield _blank_row(kernel.name) | {"failed": f"its process {reason}"}
