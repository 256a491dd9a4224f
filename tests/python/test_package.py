"""The package as a whole: its stubs, its imports, threads, and the interpreter's exit."""

import copy
import inspect
import os
import pickle
import pydoc
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cubist


def output_of(program: str) -> str:
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_stubs_are_current() -> None:
    """With CUBIST_UPDATE_STUBS set, it writes them."""
    stubs = Path(cubist.__file__).with_name("_operations.pyi")
    if os.environ.get("CUBIST_UPDATE_STUBS"):
        stubs.write_text(cubist._signatures.stub())
    assert stubs.read_text() == cubist._signatures.stub(), "run this with CUBIST_UPDATE_STUBS=1"


def test_an_operation_passes_for_a_function() -> None:
    assert list(inspect.signature(cubist.gelu).parameters) == ["x", "out", "out_dtype", "stream"]
    assert re.search(r"x: DLPack,.*out = gelu\(x\)", pydoc.render_doc(cubist.gelu), re.DOTALL)
    assert pickle.loads(pickle.dumps(cubist.gelu)) is copy.deepcopy(cubist.gelu) is cubist.gelu


def test_a_call_keeps_no_array_alive() -> None:
    x = np.ones((2, 8), np.float32)
    references = [weakref.ref(x), weakref.ref(cubist.softmax(x))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_threads_get_their_own_results() -> None:
    def row_sums(rows: int) -> list[float]:
        return cubist.sum(np.full((rows, 16), rows, np.float32)).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(row_sums, range(12))) == [[16 * rows] * rows for rows in range(12)]


def test_other_threads_run_during_a_simulation() -> None:
    x = np.ones((256, 2048), np.float32)
    out = np.zeros_like(x)
    worker = threading.Thread(target=cubist.softmax, args=[x], kwargs={"out": out})
    worker.start()
    was_half_done = False
    while worker.is_alive() and not was_half_done:
        was_half_done = len(set(out[::16, 0].tolist())) == 2
    worker.join()
    assert was_half_done


def test_exit_waits_for_daemon_threads_and_no_library_is_imported() -> None:
    program = """
import sys, threading, cubist
print([name for name in ("torch", "numpy", "jax", "cupy") if name in sys.modules])
import numpy
started = threading.Semaphore(0)
def work():
    while True:
        cubist.softmax(numpy.ones((8, 64), "f"))
        started.release()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
for _ in range(9):
    started.acquire()
"""
    assert output_of(program) == "[]\n"


@pytest.mark.torch
@pytest.mark.parametrize("order", ["cubist, torch", "torch, cubist"])
def test_either_may_be_imported_first(order: str) -> None:
    program = f"""
import {order}
print(torch.compile(cubist.softmax, fullgraph=True, backend="eager")(torch.ones(1, 2)).tolist())
import cubist_torch
"""
    assert output_of(program) == "[[0.5, 0.5]]\n"
