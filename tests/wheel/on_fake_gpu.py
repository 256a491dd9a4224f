"""Has the extension compile a kernel for the fake driver, which takes any low address."""

import ctypes

import numpy as np

import cubist

CUDA = 2  # DLPack's device type


class OnGpu:
    def __init__(self, address: int) -> None:
        self.address = address

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, 0

    def __dlpack__(self, **_: object) -> object:
        capsule = np.zeros((8, 64), np.float32).__dlpack__()
        pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype = ctypes.c_void_p
        tensor = pointer_of(ctypes.py_object(capsule), b"dltensor")
        # A DLTensor starts with its address and its device's type.
        ctypes.c_uint64.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = CUDA
        return capsule


cubist.softmax(OnGpu(0x100000), out=OnGpu(0x200000))
