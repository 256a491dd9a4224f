"""Warms the compilers' caches on all cores, then races in a child process, which is replaced after
a fault or a hang."""

import argparse
import contextlib
import functools
import math
import multiprocessing
import os
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from race import rows
from race.kernel import SampleKernel
from race.report import Row

# This process never starts CUDA, so its children can be forked with PyTorch already imported.
_Process = multiprocessing.get_context("fork").Process
_MOST_WORKERS = 16


def _warm_up(kernels: Sequence[SampleKernel], worker: int, workers: int, sweeps: bool) -> None:
    """Compiles a share of each row's configs. The race itself reports any that fail."""
    from triton.runtime.autotuner import Autotuner

    def is_mine(*key: object) -> bool:
        return zlib.crc32(" ".join(map(str, key)).encode()) % workers == worker

    launch_config = Autotuner._bench

    def compile_own(tuner: Any, *args: object, config: object, **meta: object) -> Any:  # noqa: ANN401
        if is_mine(tuner.base_fn.__name__, config):
            return launch_config(tuner, *args, config=config, **meta)
        return [math.inf]

    Autotuner._bench = compile_own
    rows.prepare("cuda", lambda launch, **_: [launch() or 0])

    # Workers start at different samples, so that one compiles what all of them run.
    first = worker % len(kernels)
    for kernel in [*kernels[first:], *kernels[:first]]:
        with contextlib.suppress(Exception):
            case = rows.case_of(kernel.name)
            for shape in case.shapes:
                inputs = rows.inputs_of(case, shape)
                for settings in [{}, *(case.sweep if sweeps else ())]:
                    if is_mine(kernel.name, shape, settings):
                        with contextlib.suppress(Exception):
                            case.ours(replace(kernel, settings=settings), *inputs)
                case.twin(*inputs)


def _warm_up_in_parallel(kernels: Sequence[SampleKernel], options: argparse.Namespace) -> None:
    start = time.monotonic()
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    workers = [
        _Process(target=_warm_up, args=(kernels, i, count, options.sweep)) for i in range(count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, start + options.timeout - time.monotonic()))
        worker.kill()
    print(f"Compiled for {time.monotonic() - start:.0f} s.", flush=True)


def _race(kernels: Sequence[SampleKernel], options: argparse.Namespace, out: Connection) -> None:
    """Sends each sample's rows, and stops after one that failed, since a fault disables CUDA."""
    if options.simulate:
        rows.interpret_triton()
        rows.prepare("cpu", lambda *_, **__: [0])
    else:
        from triton.testing import do_bench

        rows.prepare("cuda", functools.partial(do_bench, warmup=3, rep=15))
    for kernel in kernels:
        results = list(rows.race(kernel, options))
        out.send(results)
        if any("failed" in row for row in results):
            return


def race_all(program: Path, options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        left = [SampleKernel(program, name, Path(folder)) for name in options.only]
        if not options.simulate:
            _warm_up_in_parallel(left, options)
        while left:
            results, sender = multiprocessing.Pipe(duplex=False)
            process = _Process(target=_race, args=(left, options, sender))
            process.start()
            sender.close()
            has_failed = False
            while left and not has_failed:
                sample = [rows.blank(left.pop(0).name) | {"failed": "it timed out"}]
                try:
                    sample = results.recv() if results.poll(options.timeout) else sample
                except EOFError:
                    sample[0]["failed"] = "its process ended"
                has_failed = any("failed" in row for row in sample)
                yield from sample
            process.kill()
            process.join()
