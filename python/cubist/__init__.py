"""GPU kernels on any DLPack array. Arrays on the host run on a simulator that finds races.

out = cubist.matmul(a, b, bias=bias, epilogue="gelu")
cubist.load("scale.cpp").scale(x, out, 2.0)
"""

import importlib
import sys

import _cubist_launcher

from . import _native, _operations
from ._errors import (
    CompileError,
    DeviceError,
    DeviceFault,
    Error,
    ExpansionError,
    HazardError,
    IncompleteWarning,
    InputError,
    OutOfMemory,
)
from ._kernel import with_backward
from ._load import Kernels, LoadedKernel, load
from ._operations import *  # noqa: F403
from ._simulator import simulator

__version__ = _native.version
__all__ = [
    "CompileError",
    "DeviceError",
    "DeviceFault",
    "Error",
    "ExpansionError",
    "HazardError",
    "IncompleteWarning",
    "InputError",
    "Kernels",
    "LoadedKernel",
    "OutOfMemory",
    "load",
    "simulator",
    "with_backward",
]
__all__ += _operations.__all__

_cubist_launcher.point_at_nvrtc()
if sys.modules.get("torch") is not None:
    importlib.import_module("cubist.torch")
