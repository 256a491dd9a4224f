"""Calls a sample's kernel on PyTorch's tensors, by way of cubist-sample-kernel."""

import ctypes
import hashlib
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import torch

import cubist_torch

Argument: TypeAlias = torch.Tensor | int | float

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
}


def _word(argument: Argument) -> str:
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    extents, strides = (",".join(map(str, each)) for each in (argument.shape, argument.stride()))
    return f"{_TYPES[argument.dtype]}:{extents}:{strides}"


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip() or f"{command[0]} gave status {done.returncode}")
    print(done.stderr, end="", flush=True)  # spills


_loaded: dict[str, Callable[..., None]] = {}


@dataclass(frozen=True)
class SampleKernel:
    program: Path
    name: str
    folder: Path  # of the libraries that any process has built so far
    settings: Mapping[str, int] = field(default_factory=dict)

    def __call__(self, *arguments: Argument, **numbers: int) -> None:
        words = [*map(_word, arguments)]
        words += [f"{name}={value}" for name, value in {**numbers, **self.settings}.items()]
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in arguments):
            self.load(words)(*arguments)
        else:
            self.simulate(words, arguments)

    def load(self, words: list[str]) -> Callable[..., None]:
        key = f"{self.name}_{hashlib.sha256(' '.join(words).encode()).hexdigest()[:16]}"
        library = self.folder / f"{key}.so"
        if key not in _loaded:
            if not library.exists():
                self.build(words, library)
            # Not as an operator, whose first call takes seconds in each of many processes.
            (entry,) = cubist_torch._signatures(library)[0]["functions"]
            _loaded[key] = cubist_torch._Function(ctypes.CDLL(str(library)), "kernel", entry).run
        return _loaded[key]

    def build(self, words: list[str], library: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder) as draft:
            _run(self.program, "emit", self.name, draft, *words)
            _run("cc", "-shared", "-fPIC", "-o", f"{draft}/kernel.so", f"{draft}/kernel.c")
            Path(draft, "kernel.so").rename(library)

    def simulate(self, words: list[str], arguments: tuple[Argument, ...]) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder) as draft:
            spans = {}
            for index, tensor in enumerate(arguments):
                if isinstance(tensor, torch.Tensor):
                    axes = zip(tensor.shape, tensor.stride(), strict=True)
                    count = 1 + sum((extent - 1) * stride for extent, stride in axes)
                    span = tensor.as_strided((count,), (1,)).view(torch.uint8).numpy()
                    spans[Path(draft, str(index))] = span
            for path, span in spans.items():
                path.write_bytes(span.tobytes())
            _run(self.program, "simulate", self.name, draft, *words)
            for path, span in spans.items():
                span.data[:] = path.read_bytes()
