"""The vendor's kernels, reached through PyTorch, as peers for cubist-bench.

cubist-bench runs this as a child process, so that its replays and the peers' can alternate. Each
request is a line of JSON on stdin, and gets a line of JSON on stdout:

    {"row": ROW, "sets": S, "calls": C}  ->  {"peers": [{"name", "error", "worst"}], "notes": [...]}
    {"time": NAME}                       ->  {"us": the time of one replay of C calls}
"""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

Json = dict[str, Any]
Call = Callable[..., Tensor]

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


@dataclass
class Problem:
    """A row's inputs, each peer's way to do it, and the same work on f64 inputs."""

    inputs: list[Tensor]
    peers: dict[str, Call]
    exact: Call


@dataclass
class Replay:
    """A captured graph, with the tensors that it needs to stay alive."""

    graph: torch.cuda.CUDAGraph
    inputs: list[list[Tensor]]
    outputs: dict[int, Tensor]


def signed(word: int) -> int:
    return word - (1 << 64) if word >= 1 << 63 else word


def shift_right(words: Tensor, count: int) -> Tensor:
    return (words >> count) & ((1 << (64 - count)) - 1)


def scramble(words: Tensor) -> Tensor:
    words = (words ^ shift_right(words, 30)) * signed(0xBF58476D1CE4E5B9)
    words = (words ^ shift_right(words, 27)) * signed(0x94D049BB133111EB)
    return words ^ shift_right(words, 31)


def normal_inputs(row: Json, *shapes: tuple[int, ...]) -> list[Tensor]:
    """The values of `normal_sets` in toolbox.cpp, with each input's position as its seed."""
    inputs = []
    for seed, shape in enumerate(shapes):
        steps = torch.arange(math.prod(shape), device="cuda") * signed(0x9E3779B97F4A7C15)
        bits = scramble(scramble(torch.tensor(seed, device="cuda")) + steps)
        radius = (-2 * ((shift_right(bits, 40).float() + 1) * 2.0**-24).log()).sqrt()
        angle = (bits & 0xFFFFFF).float() * (2.0**-23 * math.pi)
        inputs.append((radius * angle.cos()).to(DTYPES[row["dtype"]]).view(shape))
    return inputs


def attention(row: Json) -> Problem:
    batch, hq, hkv, sq, sk, d = (row[key] for key in ("batch", "hq", "hkv", "sq", "sk", "d"))
    causal = bool(row.get("causal")) and sq > 1
    # PyTorch's own flag aligns the mask to the first key.
    mask = {"is_causal": causal}
    if causal and sq != sk:
        mask = {"attn_mask": causal_lower_right(sq, sk)}

    def through(backend: SDPBackend) -> Call:
        def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(
                    q, k, v, enable_gqa=hq != hkv, **mask
                )

        return call

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.empty_like(q)
        hidden = torch.ones(sq, sk, dtype=torch.bool, device="cuda").triu(sk - sq + 1)
        for head in range(hq):
            shared = head // (hq // hkv)
            scores = q[:, head] @ k[:, shared].mT / math.sqrt(d)
            if causal:
                scores.masked_fill_(hidden, -math.inf)
            out[:, head] = scores.softmax(-1).nan_to_num() @ v[:, shared]
        return out

    peers = {
        "cudnn": through(SDPBackend.CUDNN_ATTENTION),
        "flash2": through(SDPBackend.FLASH_ATTENTION),
    }
    keys = (batch, hkv, sk, d)
    return Problem(normal_inputs(row, (batch, hq, sq, d), keys, keys), peers, exact)


def conv2d(row: Json) -> Problem:
    n, c, hw, k, size, stride = (row[key] for key in ("n", "c", "hw", "k", "filter", "stride"))
    groups = row.get("groups", 1)

    def call(x: Tensor, weight: Tensor) -> Tensor:
        channels_first = (0, 3, 1, 2)
        x, weight = x.permute(channels_first), weight.permute(channels_first)
        return functional.conv2d(x, weight, None, stride, size // 2, 1, groups)

    inputs = normal_inputs(row, (n, hw, hw, c), (k, size, size, c // groups))
    return Problem(inputs, {"cudnn": call}, call)


def rowwise(row: Json) -> Problem:
    columns = (row["cols"],)
    calls: dict[str, Call] = {
        "argmax": lambda x, _weight, _bias: x.argmax(-1),
        "copy": lambda x, _weight, _bias: x * 1,
        "gelu": lambda x, _weight, _bias: functional.gelu(x),
        "layer_norm": lambda x, weight, bias: functional.layer_norm(x, columns, weight, bias, 1e-5),
        "rms_norm": lambda x, weight, _bias: functional.rms_norm(x, columns, weight, 1e-5),
        "scan": lambda x, _weight, _bias: x.cumsum(-1),
        "softmax": lambda x, _weight, _bias: x.softmax(-1),
        "sum": lambda x, _weight, _bias: x.sum(-1),
        "sum_columns": lambda x, _weight, _bias: x.sum(0),
        "transpose": lambda x, _weight, _bias: x.T.contiguous(),
    }
    call = calls[row["op"]]
    inputs = normal_inputs(row, (row["rows"], *columns), columns, columns)
    peers = {"torch": call}
    if row["op"] == "copy":
        peers["memcpy"] = lambda x, _weight, _bias: x.clone()
    return Problem(inputs, peers, call)


def capture(call: Call, sets: list[list[Tensor]], calls: int) -> Replay:
    call(*sets[0])  # Picks and loads its kernels outside the graph.
    torch.cuda.synchronize()
    replay = Replay(torch.cuda.CUDAGraph(), sets, {})
    with torch.cuda.graph(replay.graph):
        for number in range(calls):
            # Outputs are held, so that they rotate through memory as the inputs do.
            replay.outputs[number % len(sets)] = call(*sets[number % len(sets)])
    replay.graph.replay()
    return replay


def prepare(request: Json, replays: dict[str, Replay]) -> Json:
    replays.clear()
    torch.cuda.empty_cache()
    row = request["row"]
    problem = {"attention": attention, "conv2d": conv2d}.get(row["op"], rowwise)(row)
    exact = problem.exact(*(tensor.double() for tensor in problem.inputs)).double()
    sets = [[tensor.clone() for tensor in problem.inputs] for _ in range(request["sets"])]
    peers = []
    notes = []
    for name, call in problem.peers.items():
        try:
            replays[name] = capture(call, sets, request["calls"])
        except RuntimeError as failure:
            notes.append(f"{name}: {str(failure)[:100]}")
            continue
        difference = replays[name].outputs[0].double() - exact
        error = float(difference.norm() / exact.norm())
        if math.isfinite(error):
            peers.append({"name": name, "error": error, "worst": float(difference.abs().max())})
        else:
            notes.append(f"{name} gave a wrong result")
    return {"peers": peers, "notes": notes}


def microseconds(replay: Replay) -> float:
    """Times the second of two replays, which does not wait for the host."""
    start = torch.cuda.Event(enable_timing=True)
    stop = torch.cuda.Event(enable_timing=True)
    replay.graph.replay()
    start.record()
    replay.graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}", file=sys.stderr)
    replays: dict[str, Replay] = {}
    for line in sys.stdin:
        request = json.loads(line)
        if "row" in request:
            reply = prepare(request, replays)
        else:
            reply = {"us": microseconds(replays[request["time"]])}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
