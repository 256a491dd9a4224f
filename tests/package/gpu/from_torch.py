"""Usage: from_torch.py FOLDER

Calls the libraries in FOLDER from PyTorch on a GPU: directly, in a CUDA graph, and compiled.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

import cubist_torch

FOLDER = Path(sys.argv[1])
ops = cubist_torch.load(FOLDER / "liblinear.so")
decode = cubist_torch.load(FOLDER / "libdecode.so").decode

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    ops.linear(x * 2, weight.t(), out)
    return out.relu()


def small_integers(*shape: int) -> torch.Tensor:
    return torch.randint(-1, 2, shape, device="cuda").bfloat16()


def check_layer(name: str, function: Layer, sizes: list[int]) -> None:
    weight = small_integers(256, 128)
    for m in sizes:
        x = small_integers(m, 128)
        exact = (2 * x.double() @ weight.double().t()).relu()
        torch.testing.assert_close(function(x, weight).double(), exact, rtol=0, atol=0)
    print(f"linear is exact {name}")


def check_captured_decode() -> None:
    q = torch.randn(1, 8, 1, 64, device="cuda").bfloat16()
    k, v = torch.randn(2, 1, 2, 4096, 64, device="cuda").bfloat16()
    out = torch.empty_like(q)
    lengths = torch.zeros(1, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the library's first call, which loads its kernels
        decode(q, k, v, out, 0.125, lengths)

    for length in (1, 1000, 4096):
        lengths.fill_(length)
        out.fill_(torch.nan)
        graph.replay()
        keys, values = (x[:, :, :length].double().repeat_interleave(4, dim=1) for x in (k, v))
        weights = (0.125 * q.double() @ keys.mT).softmax(dim=-1)
        # The weights and the result are each rounded to bf16, by up to 2^-8 of their size.
        if not ((out - weights @ values).abs() <= weights @ values.abs() / 128).all():
            sys.exit(f"FAILED: decode over {length} keys")
    print("decode is right in a CUDA graph")


def expect_refusal(words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except (RuntimeError, ValueError) as error:
        if words not in str(error):
            raise
    else:
        sys.exit(f"FAILED: nothing said '{words}'")


def check_refusals() -> None:
    x, weight = small_integers(16, 128), torch.nn.Parameter(small_integers(256, 128))
    recorded = small_integers(16, 256).requires_grad_() * 2
    compiled = torch.compile(layer, fullgraph=True)
    expect_refusal("gradient of 'b' would be lost", lambda: layer(x, weight))
    expect_refusal("gradient of 'b' would be lost", lambda: compiled(x, weight))
    expect_refusal("gradient of 'out'", lambda: ops.linear(x, weight.detach().t(), recorded))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            exact = (2 * x.double() @ weight.double().t()).relu()
            for function in (layer, compiled):
                torch.testing.assert_close(function(x, weight).double(), exact, rtol=0, atol=0)

    q, cache = small_integers(1, 8, 1, 64), small_integers(1, 2, 4096, 64)
    lengths = torch.ones(1, dtype=torch.int32, device="cuda")
    expect_refusal("cannot hold", lambda: decode(q, cache, cache, q.clone(), 1e300, lengths))
    print("gradients and scalars that would be lost are refused")


def main() -> None:
    torch.manual_seed(0)
    check_layer("on the default stream", layer, [16, 1, 17, 5000])
    with torch.cuda.stream(torch.cuda.Stream()):
        check_layer("on another stream", layer, [16, 5000])
    check_captured_decode()
    check_layer("compiled", torch.compile(layer, fullgraph=True, dynamic=True), [40, 16, 5000])
    torch.compiler.reset()
    graphed = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    check_layer("compiled into CUDA graphs", graphed, [300] * 4)
    torch.compiler.reset()
    check_refusals()


if __name__ == "__main__":
    main()
