#!/usr/bin/env python3
"""The host's time for one warm call from Python, beside Triton's launch and PyTorch's own calls.

Each figure is the median of 301 batches of 100 calls. The rows take turns, and the GPU is idle at
the start of each batch, so no call waits for room in its queue. It needs a GPU, PyTorch and Triton.
"""

import argparse
import ctypes
import json
import statistics
import timeit
from pathlib import Path

import torch
import triton
import triton.language as tl

import cubist

BATCHES, CALLS = 301, 100

# Each statement is timed as it stands, with no function around it.
ROWS = {
    "`cubist.softmax(x)`": "cubist.softmax(x)",
    "`cubist.softmax(x, out=out)`": "cubist.softmax(x, out=out)",
    "`cubist.matmul(a, b)`": "cubist.matmul(a, b)",
    "`cubist.matmul(a, b, out=product)`": "cubist.matmul(a, b, out=product)",
    '`cubist.matmul(a, b, bias=bias, epilogue="gelu")`': (
        "cubist.matmul(a, b, bias=bias, epilogue='gelu')"
    ),
    "A matmul whose long K is split, through a workspace": "cubist.matmul(wide, tall)",
    "A loaded kernel of three tensors": "kernels.add(u, v, w)",
    "Triton's launch of the same kernel": "add[(4,)](u, v, w, 1024, BLOCK=256)",
    "The driver's launch of an empty kernel, through ctypes": "launch(*empty)",
    "`torch.softmax(x, -1)`": "torch.softmax(x, -1)",
    "`torch.matmul(a, b)`": "torch.matmul(a, b)",
    "`torch.matmul` of that long K": "torch.matmul(wide, tall)",
}


@triton.jit  # type: ignore[untyped-decorator]
def add(
    x: tl.tensor, y: tl.tensor, total: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + i, tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)


def empty_launch(driver: ctypes.CDLL) -> tuple[object, ...]:
    """The arguments of `cuLaunchKernelEx` for one thread that does nothing."""
    ptx = b".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry nothing() { ret; }"
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    config = (ctypes.c_uint * 14)(*[1] * 6)  # a CUlaunchConfig starts with the grid and the block
    arguments = (config, function, None, None)
    if (
        driver.cuModuleLoadData(ctypes.byref(module), ptx)
        or driver.cuModuleGetFunction(ctypes.byref(function), module, b"nothing")
        or driver.cuLaunchKernelEx(*arguments)
    ):
        raise RuntimeError("the driver refused the empty kernel")
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="OUT", help="also write the rows here")
    parser.add_argument(
        "--kernel",
        type=Path,
        default=Path(__file__).with_suffix(".cpp"),
        help="python_call.cpp, or what `cubist build --loadable` made of it",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    x, out = (torch.randn(64, 1024, device="cuda") for _ in range(2))
    a, b, product = (torch.randn(256, 256, device="cuda").bfloat16() for _ in range(3))
    u, v, w = (torch.randn(1024, device="cuda") for _ in range(3))
    bias, kernels = a[0].clone(), cubist.load(options.kernel)
    kernels.add(u, v, w)
    torch.testing.assert_close(w, u + v)
    torch.testing.assert_close(cubist.softmax(x), x.softmax(-1))
    torch.testing.assert_close(
        cubist.matmul(a, b), (a.float() @ b.float()).bfloat16(), rtol=2**-7, atol=2**-7
    )

    names = globals() | {"kernels": kernels, "x": x, "out": out, "u": u, "v": v, "w": w}
    names |= {"a": a, "b": b, "product": product, "bias": bias}
    wide, weight = (torch.randn(n, 8192, device="cuda").bfloat16() for n in (16, 256))
    names |= {"wide": wide, "tall": weight.T}
    driver = ctypes.CDLL("libcuda.so.1")
    names |= {"launch": driver.cuLaunchKernelEx, "empty": empty_launch(driver)}
    timers = {name: timeit.Timer(statement, globals=names) for name, statement in ROWS.items()}
    times: dict[str, list[float]] = {name: [] for name in ROWS}
    for _ in range(1 + BATCHES):
        for name, timer in timers.items():
            torch.cuda.synchronize()
            times[name].append(1e6 * timer.timeit(CALLS) / CALLS)

    medians = {name: round(statistics.median(each[1:]), 2) for name, each in times.items()}
    for name, us in medians.items():
        print(f"{us:6.2f} us  {name}")
    if options.json:
        machine = (
            f"the host of an {torch.cuda.get_device_name()}, with PyTorch "
            f"{torch.__version__.partition('+')[0]} and Triton {triton.__version__}"
        )
        rows = [{"name": name, "us": us} for name, us in medians.items()]
        options.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
