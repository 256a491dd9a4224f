"""What Cubist raises. Each class stands for the C++ exception of the same name."""


class Error(Exception):
    """The base of Cubist's exceptions."""

    __module__ = "cubist"


class InputError(Error, ValueError):
    """A call's arrays or settings cannot be used."""

    __module__ = "cubist"


class ExpansionError(Error):
    """A kernel misuses the language. The message starts with the file and line at fault."""

    __module__ = "cubist"


class CompileError(Error):
    """A compiler is missing, or refused a file or a kernel."""

    __module__ = "cubist"


class DeviceError(Error, RuntimeError):
    """The driver is missing, too old, or refused a call."""

    __module__ = "cubist"


class OutOfMemory(DeviceError, MemoryError):
    """A workspace could not be allocated."""

    __module__ = "cubist"


class DeviceFault(Error, RuntimeError):
    """A kernel faulted on the GPU. The process cannot use that GPU again."""

    __module__ = "cubist"


class HazardError(Error, RuntimeError):
    """The simulator found a race, a deadlock or a fault. The message is its report."""

    __module__ = "cubist"

    def __init__(self, report: str, hazard: str, kernel: str, buffer: str, seed: int) -> None:
        super().__init__(report, hazard, kernel, buffer, seed)
        self.report = report
        self.hazard = hazard
        self.kernel = kernel
        self.buffer = buffer
        self.seed = seed

    def __str__(self) -> str:
        return self.report


class IncompleteWarning(UserWarning):
    """The simulator found no hazard, but could not simulate something that mattered."""

    __module__ = "cubist"
