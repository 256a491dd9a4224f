"""Turns a shared library made by `cubist_add_kernels` into PyTorch operators.

    ops = cubist_torch.load("build/liblinear.so")
    ops.linear(x, weight.t(), out)  # also torch.ops.linear.linear

An operator takes the C function's arguments, writes its outputs in place and returns nothing. It
runs on PyTorch's current stream with a workspace from PyTorch's allocator, so CUDA graphs can
capture it and `torch.compile` can trace it. It has no derivative, so it refuses a tensor whose
gradient is being recorded. This file needs only PyTorch, and may be copied.
"""

import contextlib
import ctypes
import json
import keyword
import math
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

__all__ = ["load"]

_SIGNATURE_VERSION = 1
_SIGNATURE = re.compile(rb'\{"cubist_signature": \d[^\0]*')
_MOST_AXES = 8
_WORKSPACE_ALIGNMENT = 256
_OK, _BAD_ARGUMENT = 0, 1

# For each of Cubist's types, its name in PyTorch and the C type of a scalar.
_TYPES: dict[str, tuple[str, Any]] = {
    "bool": ("bool", ctypes.c_bool),
    "i8": ("int8", ctypes.c_int8),
    "i16": ("int16", ctypes.c_int16),
    "i32": ("int32", ctypes.c_int32),
    "i64": ("int64", ctypes.c_int64),
    "u8": ("uint8", ctypes.c_uint8),
    "u16": ("uint16", ctypes.c_uint16),
    "u32": ("uint32", ctypes.c_uint32),
    "u64": ("uint64", ctypes.c_uint64),
    "e4m3": ("float8_e4m3fn", ctypes.c_uint8),
    "e5m2": ("float8_e5m2", ctypes.c_uint8),
    "f16": ("float16", ctypes.c_uint16),
    "bf16": ("bfloat16", ctypes.c_uint16),
    "tf32": ("float32", ctypes.c_uint32),
    "f32": ("float32", ctypes.c_float),
    "f64": ("float64", ctypes.c_double),
}


class _CTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int32),
        ("extents", ctypes.c_int64 * _MOST_AXES),
        ("strides", ctypes.c_int64 * _MOST_AXES),
    )


@dataclass(frozen=True)
class _Argument:
    name: str
    dtype: torch.dtype
    c_type: Any
    rank: int | None  # None for a scalar
    is_written: bool

    @staticmethod
    def of(function: str, entry: dict[str, Any]) -> "_Argument":
        name = entry["name"]
        if entry["type"] not in _TYPES:
            raise TypeError(f"{function} takes {name} as {entry['type']}, which PyTorch lacks")
        dtype, scalar = _TYPES[entry["type"]]
        return _Argument(
            name=f"{name}_" if keyword.iskeyword(name) or name == "self" else name,
            dtype=getattr(torch, dtype),
            c_type=_CTensor if "rank" in entry else scalar,
            rank=entry.get("rank"),
            is_written=entry.get("access", "in") != "in",
        )

    def schema(self, position: int) -> str:
        if self.rank is not None:
            kind = f"Tensor(a{position}!)" if self.is_written else "Tensor"
        elif self.dtype == torch.bool:
            kind = "bool"
        else:
            kind = "float" if self.dtype.is_floating_point else "SymInt"
        return f"{kind} {self.name}"

    def check(self, tensor: torch.Tensor) -> None:
        """The C function checks all else, but cannot see a type, nor hold over 8 axes."""
        if tensor.dtype != self.dtype or tensor.dim() != self.rank:
            raise ValueError(
                f"argument '{self.name}' must have rank {self.rank} and type {self.dtype}, "
                f"but has rank {tensor.dim()} and type {tensor.dtype}"
            )

    def tensor_for_c(self, tensor: torch.Tensor) -> _CTensor:
        self.check(tensor)
        return _CTensor(tensor.data_ptr(), tensor.dim(), tuple(tensor.shape), tensor.stride())

    def scalar_for_c(self, value: float) -> float:
        if not self.dtype.is_floating_point:
            if self.c_type(value).value != value:
                raise ValueError(f"argument '{self.name}' is {value}, which is no {self.dtype}")
            return value
        if self.c_type in (ctypes.c_float, ctypes.c_double):
            self.check_rounding(value, self.c_type(value).value)
            return value
        rounded = torch.tensor([value], dtype=torch.float64, device="cpu").to(self.dtype)
        self.check_rounding(value, rounded.float().item())
        return int.from_bytes(bytes(rounded.view(torch.uint8).tolist()), "little")

    def check_rounding(self, value: float, held: float) -> None:
        """A number that is too large becomes infinite or NaN, or an 8-bit type's largest."""
        is_near = math.isfinite(held) and abs(value) <= 1.125 * abs(held) + 1
        if not (is_near or held == value or math.isnan(value)):
            raise ValueError(f"argument '{self.name}' is {value}, which {self.dtype} cannot hold")


@contextlib.contextmanager
def _current_stream(device: torch.device) -> Iterator[int]:
    """Makes the device current, and gives the handle of PyTorch's stream on it."""
    if device.type != "cuda":
        raise ValueError(f"the tensors must be on a CUDA device, but are on {device}")
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream


class _Function:
    """One exported name: the C function that launches it, and the one that sizes its workspace."""

    def __init__(self, library: ctypes.CDLL, prefix: str, entry: dict[str, Any]) -> None:
        self.name: str = entry["name"]
        self.arguments = [_Argument.of(self.name, argument) for argument in entry["arguments"]]
        types = [argument.c_type for argument in self.arguments]
        self.launch = library[self.name]
        self.launch.argtypes = [*types, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        self.measure = library[f"{self.name}_workspace"]
        self.measure.argtypes = [*types, ctypes.POINTER(ctypes.c_size_t)]
        self.last_error = library[f"{prefix}_last_error"]
        self.last_error.restype = ctypes.c_char_p

    def register(self, namespace: str) -> None:
        """Autograd is off inside a custom operator, so an outer one looks for gradients first."""
        parameters = ", ".join(argument.schema(i) for i, argument in enumerate(self.arguments))
        schema = f"({parameters}) -> ()"
        inner = torch.library.custom_op(
            f"{namespace}::_{self.name}",  # no export's name starts so
            self.run,
            mutates_args=[argument.name for argument in self.arguments if argument.is_written],
            schema=schema,
        )
        inner.register_fake(self.trace)

        def outer(*values: torch.Tensor | float) -> None:
            self.refuse_gradients(values)
            inner(*values)

        torch.library.define(f"{namespace}::{self.name}", schema)
        torch.library.impl(f"{namespace}::{self.name}", "CompositeImplicitAutograd", outer)

    def refuse_gradients(self, values: tuple[torch.Tensor | float, ...]) -> None:
        for argument, value in zip(self.arguments, values, strict=True):
            if not isinstance(value, torch.Tensor):
                continue
            is_recorded = value.requires_grad and torch.is_grad_enabled()
            if is_recorded or forward_ad.unpack_dual(value).tangent is not None:
                fate = "made wrong by overwriting it" if argument.is_written else "lost"
                raise RuntimeError(
                    f"{self.name} has no derivative, so the gradient of '{argument.name}' would be "
                    f"{fate}; call it under torch.inference_mode(), or in the forward of a "
                    "torch.autograd.Function"
                )

    def trace(self, *values: torch.Tensor | float) -> None:
        for argument, value in zip(self.arguments, values, strict=True):
            if isinstance(value, torch.Tensor):
                argument.check(value)

    def run(self, *values: torch.Tensor | float) -> None:
        passed = [
            argument.tensor_for_c(value)
            if isinstance(value, torch.Tensor)
            else argument.scalar_for_c(value)
            for argument, value in zip(self.arguments, values, strict=True)
        ]
        devices = {value.device for value in values if isinstance(value, torch.Tensor)}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"the tensors of {self.name} must share a device, but are on {names}")
        device = devices.pop() if devices else torch.device("cuda")

        with _current_stream(device) as stream:
            size = ctypes.c_size_t()
            self.raise_on_failure(self.measure(*passed, ctypes.byref(size)))
            address = 0
            if size.value > 0:
                # The allocator gives it again only to work that follows on this stream.
                padded = size.value + _WORKSPACE_ALIGNMENT
                workspace = torch.empty(padded, dtype=torch.uint8, device=device)
                address = workspace.data_ptr() + -workspace.data_ptr() % _WORKSPACE_ALIGNMENT
            self.raise_on_failure(self.launch(*passed, address, size, stream))

    def raise_on_failure(self, status: int) -> None:
        if status != _OK:
            kind = ValueError if status == _BAD_ARGUMENT else RuntimeError
            raise kind(f"{self.name}: {self.last_error().decode(errors='replace')}")


def _signatures(path: Path) -> list[dict[str, Any]]:
    """Read from the file, so that a library may be renamed, or hold several static ones."""
    signatures = [json.loads(text) for text in set(_SIGNATURE.findall(path.read_bytes()))]
    if not signatures:
        raise ValueError(f"{path} holds no kernels from cubist_add_kernels")
    for signature in signatures:
        if signature["cubist_signature"] != _SIGNATURE_VERSION:
            raise ValueError(
                f"{path} has a signature of version {signature['cubist_signature']}, and this "
                f"cubist_torch.py reads version {_SIGNATURE_VERSION}"
            )
    return signatures


_lock = threading.Lock()
_owners: dict[tuple[str, str], Path] = {}


def load(path: str | os.PathLike[str], namespace: str | None = None) -> SimpleNamespace:
    """Registers each function of a shared library as `torch.ops.<namespace>.<function>`.

    The namespace defaults to the name of the library's CMake target. Returns the operators as
    attributes. Loading a file again changes nothing.
    """
    file = Path(path).resolve()
    signatures = _signatures(file)
    library = ctypes.CDLL(str(file))
    operators = {}
    with _lock:
        for signature in signatures:
            space = namespace or signature["library"]
            for entry in signature["functions"]:
                name = entry["name"]
                if (space, name) not in _owners:
                    _Function(library, signature["library"], entry).register(space)
                    _owners[space, name] = file
                if _owners[space, name] != file:
                    raise ValueError(
                        f"{space}::{name} already comes from {_owners[space, name]}; "
                        f"load {file} with another namespace"
                    )
                operators[name] = getattr(getattr(torch.ops, space), name)
    return SimpleNamespace(**operators)
