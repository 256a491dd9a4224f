"""Markers, and the kinds of array on which the operations are tested."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import cubist

HERE = Path(__file__).parent


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "torch: needs PyTorch")
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("filterwarnings", "error::cubist.IncompleteWarning")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("torch") or item.get_closest_marker("gpu"):
        torch = pytest.importorskip("torch")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            pytest.skip("there is no GPU")


@dataclass
class Kind:
    """One library's arrays on one device."""

    make: Callable[[np.ndarray], Any]
    read: Callable[[Any], np.ndarray]


def kind_named(name: str) -> Kind:
    library, _, place = name.partition("-")
    module = pytest.importorskip(library)
    if library == "torch":
        return Kind(lambda x: module.tensor(x, device=place), lambda x: x.cpu().numpy())
    if library == "cupy":
        return Kind(module.asarray, module.asnumpy)
    if library == "jax":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        device = module.devices(place)[0]
        return Kind(lambda x: module.device_put(x, device), np.asarray)
    return Kind(np.array, np.asarray)


ON_GPU = [pytest.mark.torch, pytest.mark.gpu]


@pytest.fixture(
    params=[
        "numpy",
        pytest.param("torch-cpu", marks=pytest.mark.torch),
        pytest.param("jax-cpu", marks=pytest.mark.torch),
        *(pytest.param(name, marks=ON_GPU) for name in ("torch-cuda", "cupy", "jax-cuda")),
    ]
)
def kind(request: pytest.FixtureRequest) -> Kind:
    return kind_named(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    """One of PyTorch's."""
    return request.param


@pytest.fixture(scope="session")
def trained() -> cubist.Kernels:
    """Where there is no compiler, CUBIST_TEST_LOADABLES names a folder that has it built."""
    built = os.environ.get("CUBIST_TEST_LOADABLES")
    return cubist.load(Path(built, "trained.so") if built else HERE / "trained.cpp")
