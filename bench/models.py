"""Holds the ResNet-18 and GPT-2 samples to PyTorch.

    models.py check   the published checkpoints on a small input, against timm and transformers
    models.py time    full sizes on a GPU, with random weights, against torch.compile and eager
                      PyTorch, each in a CUDA graph

Both demand that, once each row's mean is subtracted, our f16 logits are at most twice as far from
PyTorch's f32 logits as its own f16 logits are. `time` needs only torch and safetensors.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Row = dict[str, Any]

ROUNDS = 31


def resnet_blocks() -> Iterator[tuple[str, int, int]]:
    """Each block's name, filters and stride."""
    for stage in range(4):
        yield f"layer{stage + 1}.0", 64 << stage, 2 if stage else 1
        yield f"layer{stage + 1}.1", 64 << stage, 1


def resnet_shapes() -> Shapes:
    shapes: Shapes = {"fc.weight": (1000, 512), "fc.bias": (1000,)}

    def add(conv: str, norm: str, filters: int, channels: int, size: int) -> None:
        shapes[f"{conv}.weight"] = (filters, channels, size, size)
        for part in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{part}"] = (filters,)

    add("conv1", "bn1", 64, 3, 7)
    for name, filters, stride in resnet_blocks():
        add(f"{name}.conv1", f"{name}.bn1", filters, filters // stride, 3)
        add(f"{name}.conv2", f"{name}.bn2", filters, filters, 3)
        if stride != 1:
            add(f"{name}.downsample.0", f"{name}.downsample.1", filters, filters // stride, 1)
    return shapes


def resnet(weights: Weights, images: Tensor) -> Tensor:
    def layer(conv: str, norm: str, x: Tensor, stride: int) -> Tensor:
        weight = weights[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = layer("conv1", "bn1", images.permute(0, 3, 1, 2), 2).relu_()
    x = functional.max_pool2d(x, 3, 2, 1)
    for name, _, stride in resnet_blocks():
        y = layer(f"{name}.conv1", f"{name}.bn1", x, stride).relu_()
        y = layer(f"{name}.conv2", f"{name}.bn2", y, 1)
        if stride != 1:
            x = layer(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        x = y.add_(x).relu_()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def gpt2_shapes() -> Shapes:
    layers: Shapes = {"ln_f": (768,)}
    for block in range(12):
        layers |= {
            f"h.{block}.ln_1": (768,),
            f"h.{block}.ln_2": (768,),
            f"h.{block}.attn.c_attn": (768, 2304),
            f"h.{block}.attn.c_proj": (768, 768),
            f"h.{block}.mlp.c_fc": (768, 3072),
            f"h.{block}.mlp.c_proj": (3072, 768),
        }
    shapes: Shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def gpt2(weights: Weights, tokens: Tensor) -> Tensor:
    """Faster than transformers' own, whose GELU takes several kernels."""
    batch, length = tokens.shape

    def norm(name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (768,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def conv1d(name: str, x: Tensor) -> Tensor:
        return functional.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    x = functional.embedding(tokens, weights["wte.weight"]) + weights["wpe.weight"][:length]
    for name in (f"h.{block}" for block in range(12)):
        qkv = conv1d(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
        q, k, v = qkv.view(batch, length, 3, 12, 64).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + conv1d(f"{name}.attn.c_proj", y.transpose(1, 2).reshape(x.shape))
        y = conv1d(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x))
        x = x + conv1d(f"{name}.mlp.c_proj", functional.gelu(y, approximate="tanh"))
    return functional.linear(norm("ln_f", x), weights["wte.weight"])


def published_resnet(repository: str, dtype: torch.dtype, images: Tensor) -> Tensor:
    import timm

    model = timm.create_model(f"hf_hub:{repository}", pretrained=True).eval().to(dtype)
    return model(images.permute(0, 3, 1, 2).to(dtype))


def published_gpt2(repository: str, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(repository).eval().to(dtype)(tokens).logits


@dataclass(frozen=True)
class Model:
    name: str
    repository: str
    input_name: str
    shapes: Shapes
    forward: Callable[[Weights, Tensor], Tensor]
    published: Callable[[str, torch.dtype, Tensor], Tensor]

    def random_input(self, batch: int, size: int) -> Tensor:
        """`size` is an image's side, or a sequence's length."""
        if self.input_name == "tokens":
            return torch.randint(self.shapes["wte.weight"][0], (batch, size))
        return torch.randn(batch, size, size, 3).half()

    def random_weights(self) -> Weights:
        """Of sizes that keep every layer's values near 1."""

        def draw(name: str, shape: tuple[int, ...]) -> Tensor:
            if len(shape) > 1:
                return torch.randn(shape) / math.sqrt(math.prod(shape[1:]))
            is_factor = name.endswith(("weight", "running_var"))
            return torch.rand(shape) + 0.5 if is_factor else torch.randn(shape) / 10

        return {name: draw(name, shape) for name, shape in self.shapes.items()}


RESNET = Model(
    "resnet18", "timm/resnet18.a1_in1k", "images", resnet_shapes(), resnet, published_resnet
)
GPT2 = Model("gpt2", "openai-community/gpt2", "tokens", gpt2_shapes(), gpt2, published_gpt2)

# A model, a batch and a size.
Case = tuple[Model, int, int]
CHECKED: list[Case] = [(RESNET, 1, 224), (GPT2, 1, 32)]
TIMED: list[Case] = [(RESNET, 1, 224), (RESNET, 64, 224), (GPT2, 8, 1024)]


def set_up_pytorch() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False


def error(logits: Tensor, exact: Tensor) -> float:
    """The Frobenius norm of the difference over that of `exact`, each less its rows' means."""

    def centred(x: Tensor) -> Tensor:
        x = x.to(exact.device).float()
        return x - x.mean(-1, keepdim=True)

    return float((centred(logits) - centred(exact)).norm() / centred(exact).norm())


def agrees(label: str, ours: Tensor, theirs: Tensor, exact: Tensor) -> bool:
    our_error, their_error = error(ours, exact), error(theirs, exact)
    is_close = our_error <= 2 * their_error
    verdict = "agrees" if is_close else "DISAGREES"
    print(f"{label}: {verdict}; error {our_error:.2e}, and PyTorch's in f16 {their_error:.2e}")
    return is_close


@contextmanager
def sample_files(model: Model, given: Tensor) -> Iterator[tuple[Path, Path]]:
    """The sample's INPUTS and OUTPUT, in a folder of their own."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder) / "inputs.safetensors"
        save_file({model.input_name: given}, inputs)
        yield inputs, Path(folder) / "logits.safetensors"


def check(program: Path, model: Model, batch: int, size: int) -> bool:
    from huggingface_hub import hf_hub_download

    set_up_pytorch()
    checkpoint = hf_hub_download(model.repository, "model.safetensors")
    given = model.random_input(batch, size)
    with sample_files(model, given) as (inputs, output):
        subprocess.run([program, model.name, checkpoint, inputs, output], check=True)
        ours = load_file(output)["logits"]
    exact = model.published(model.repository, torch.float32, given)
    theirs = model.published(model.repository, torch.float16, given)

    weights = load_file(checkpoint)
    same_shapes = all(weights[name].shape == shape for name, shape in model.shapes.items())
    timed = model.forward(weights, given.float() if given.is_floating_point() else given)
    if not same_shapes or not error(timed, exact) < 1e-4:
        sys.exit(f"the {model.name} that this script times is not the published model")
    return agrees(f"{model.name} {list(given.shape)}", ours, theirs, exact)


def on_gpu(weights: Weights, dtype: torch.dtype) -> Weights:
    def moved(weight: Tensor) -> Tensor:
        layout = torch.channels_last if weight.dim() == 4 else torch.contiguous_format
        return weight.to("cuda", dtype, memory_format=layout)

    return {name: moved(weight) for name, weight in weights.items()}


def compiled(
    model: Model, weights: Weights, before_first_run: Callable[[], None]
) -> Callable[[Tensor], Tensor]:
    """torch.compile, with the weights frozen so that it folds batch norms into convolutions."""
    from torch._inductor import config

    config.freezing = True
    # Only a module's parameters are frozen.
    names = list(weights)
    parameters = torch.nn.ParameterList(weights.values()).requires_grad_(False).eval()

    def forward(given: Tensor) -> Tensor:
        return model.forward({name: parameters[i] for i, name in enumerate(names)}, given)

    def inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        program = torch._inductor.compile(graph, inputs)
        before_first_run()
        return program

    result: Callable[[Tensor], Tensor] = torch.compile(
        forward, backend=inductor, fullgraph=True, dynamic=False
    )
    return result


class Replay:
    """A model's call as a CUDA graph."""

    def __init__(self, forward: Callable[[Tensor], Tensor], given: Tensor) -> None:
        for _ in range(3):  # Compiles, tunes and loads its kernels outside the graph.
            forward(given)
        torch.cuda.synchronize()
        self.forward = forward  # Owns the weights that the graph reads.
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.logits = forward(given)

    def microseconds(self) -> float:
        """Times the second of two replays, as the sample does."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()
        start.record()
        self.graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3


def time(program: Path, case: Case, parent: Connection) -> None:
    """Compiles, tells `parent` so, waits for its turn on the GPU, and then sends its row."""
    model, batch, size = case
    set_up_pytorch()
    weights = model.random_weights()
    host_input = model.random_input(batch, size)
    given = host_input.cuda()
    halves = on_gpu(weights, torch.float16)

    with sample_files(model, host_input) as (inputs, output):
        checkpoint = inputs.with_name("weights.safetensors")
        save_file(weights, checkpoint)
        command: list[str | Path] = [program, model.name, checkpoint, inputs, output, "--time"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as sample:

            def read_line() -> str:
                assert sample.stdout
                line: str = sample.stdout.readline()
                return line or sys.exit(f"{program} failed")

            def wait_for_turn() -> None:
                read_line()  # The sample names its device once it has compiled its kernels.
                torch.cuda.synchronize()
                parent.send("compiled")
                parent.recv()

            def our_microseconds() -> float:
                print(file=sample.stdin, flush=True)
                return float(read_line())

            # Inductor and cuDNN tune their kernels in the first run, so it needs the GPU to itself.
            peers = {"torch.compile": Replay(compiled(model, halves, wait_for_turn), given)}
            peers["eager"] = Replay(lambda x: model.forward(halves, x), given)
            timers = [our_microseconds, *(peer.microseconds for peer in peers.values())]
            rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        ours = load_file(output)["logits"]

    our_time, *peer_times = (statistics.median(times) for times in zip(*rounds, strict=True))
    wide = given.float() if given.is_floating_point() else given
    exact = model.forward(on_gpu(weights, torch.float32), wide)
    label = f"{model.name} {list(given.shape)}"
    parent.send(
        {
            "name": model.name,
            "shape": list(given.shape),
            "us": our_time,
            "peers": dict(zip(peers, peer_times, strict=True)),
            "ratio": min(peer_times) / our_time,
            "error": error(ours, exact),
            "peer_errors": {name: error(peer.logits, exact) for name, peer in peers.items()},
            "accurate": agrees(label, ours, peers["eager"].logits, exact),
        }
    )


def time_all(program: Path, cases: list[Case]) -> Iterator[Row]:
    """Compiles all at once, each in a process, and then times each alone. A failure has no row."""
    context = multiprocessing.get_context("spawn")
    workers = []
    for case in cases:
        pipe, far_end = context.Pipe()
        process = context.Process(target=time, args=(program, case, far_end))
        process.start()
        far_end.close()
        workers.append((process, pipe))

    def reply(pipe: Connection) -> object:
        try:
            return pipe.recv()
        except EOFError:  # The worker has printed why it ended.
            return None

    for process, pipe in [worker for worker in workers if reply(worker[1])]:
        pipe.send("your turn")
        if isinstance(row := reply(pipe), dict):
            yield row
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=("check", "time"))
    parser.add_argument("--program", type=Path, default=Path("build/bin/sample-model"))
    parser.add_argument("--only", choices=(RESNET.name, GPT2.name))
    parser.add_argument("--json", type=Path, metavar="OUT", help="where `time` writes its rows")
    arguments = parser.parse_args()
    if not arguments.program.is_file():
        parser.error(f"there is no {arguments.program}; build it, or give --program")
    if arguments.job == "time" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if arguments.job == "check" and arguments.json:
        parser.error("--json goes with `time`")

    program = arguments.program.resolve()
    cases = CHECKED if arguments.job == "check" else TIMED
    cases = [case for case in cases if arguments.only in (None, case[0].name)]
    if arguments.job == "check":
        verdicts = [check(program, *case) for case in cases]
        return 0 if all(verdicts) else 1

    rows = []
    for row in time_all(program, cases):
        rows.append(row)
        peers = ", ".join(f"{name} {us:.1f} us" for name, us in row["peers"].items())
        times = f"{row['us']:.1f} us, {peers}, ratio {row['ratio']:.2f}"
        print(f"{row['name']} {row['shape']}: {times}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
    return 0 if len(rows) == len(cases) and all(row["accurate"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
