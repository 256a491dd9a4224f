"""The commands that pip installs.

They are outside the package `cubist`, so that starting one does not load the extension.
"""

import os
import signal
import sys


def point_at_nvrtc() -> None:
    """Have this process and its children use the NVRTC that pip installed for this Python."""
    if os.environ.get("CUBIST_NVRTC_DIR"):
        return
    for packages in sys.path:
        folder = os.path.join(packages, "nvidia", "cu13", "lib")
        if os.path.isfile(os.path.join(folder, "libnvrtc.so.13")):
            os.environ["CUBIST_NVRTC_DIR"] = os.path.abspath(folder)
            return


def _become(name: str) -> None:
    point_at_nvrtc()
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "cubist", "_package", "bin", name)
    os.execv(program, [program, *sys.argv[1:]])


def cubist() -> None:
    _become("cubist")


def cubist_env() -> None:
    _become("cubist-env")
