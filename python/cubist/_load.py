"""`cubist.load`: the kernels of a C++ file, as Python functions."""

import collections
import enum
import functools
import hashlib
import keyword
import numbers
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import _native
from ._dtypes import plain_number
from ._entry import traceable
from ._errors import CompileError, InputError
from ._kernel import Kernel, Parameter, with_backward
from ._returning import Maker, Returning
from ._signatures import spelt

AnyPath = str | os.PathLike[str]
Shapes = tuple[tuple[int | None, ...], ...]

_COMMANDS = Path(__file__).parent / "_package" / "bin"
_ELF = b"\x7fELF"


@traceable
class LoadedKernel(Kernel):
    """A function or an export of a loaded file."""

    def __init__(self, name: str, native: "_native.FileKernel") -> None:
        described = native.parameters()
        names = _python_names([each[0] for each in described])
        parameters = [
            Parameter(own, access, *default)
            for own, (_, access, _, _, *default) in zip(names, described, strict=True)
        ]
        doc = "\n".join(
            f"{own}: {takes}" + "".join(f" (default: {spelt(value)})" for value in default)
            for own, (_, _, takes, _, *default) in zip(names, described, strict=True)
        )
        super().__init__(name, parameters, native.launch, doc)
        self.optional = tuple(own for own, each in zip(names, described, strict=True) if each[3])
        self.take_shortcut(native.shortcut())
        self._native = native
        self._cpp_names = {own: each[0] for own, each in zip(names, described, strict=True)}
        self._is_exact = False
        self._in_place: dict[str, str] = {}
        self._variants: dict[object, LoadedKernel] = {}

    def exact(self) -> "LoadedKernel":
        """The same kernel with every extent and stride static, and so compiled for each shape."""
        return self._variant(True, self._in_place)

    def in_place_with(self, /, **partners: str) -> "LoadedKernel":
        """The same kernel, where `y="x"` lets the output `y` be the very same array as `x`."""
        return self._variant(self._is_exact, self._in_place | partners)

    def with_backward(self, backward: Callable[..., Any]) -> "LoadedKernel":
        """The same kernel with this derivative; see `cubist.with_backward`."""
        return with_backward(self, backward)

    def returning(self, /, **outputs: Maker) -> Returning:
        """A function that allocates these outputs, and returns them.

        `y="x"` makes `y` like the argument `x`. `y=lambda a, b: ...` makes it from those arguments.
        """
        return Returning(self, outputs)

    def _variant(self, is_exact: bool, in_place: dict[str, str]) -> "LoadedKernel":
        pairs = {}
        for written, partner in in_place.items():
            if not isinstance(partner, str):
                raise TypeError(f'in_place_with takes a parameter\'s name, as in {written}="x"')
            pairs[self._cpp_names.get(written, written)] = self._cpp_names.get(partner, partner)
        key = (is_exact, frozenset(pairs.items()), self.backward)
        if key not in self._variants:
            variant = LoadedKernel(self.name, self._native.with_choices(is_exact, pairs))
            variant._is_exact, variant._in_place = is_exact, in_place
            variant.backward = self.backward
            self._variants[key] = variant
        return self._variants[key]


class NoSuchKernel(InputError, AttributeError):
    """The file has no kernel of that name, or none that Python can call."""


class Kernels:
    """A loaded file. Each kernel is an attribute, or an item such as `kernels["space::name"]`."""

    def __init__(self, native: "_native.FileKernels") -> None:
        self.__native = native
        # As plain attributes, they are constants to torch.compile.
        for name in native.names():
            setattr(self, name, LoadedKernel(name.rpartition("::")[2], native.find(name)))

    def __getattr__(self, name: str) -> LoadedKernel:
        if name.startswith(("__", "_Kernels__")):
            raise AttributeError(name)
        try:
            kernel = LoadedKernel(name.rpartition("::")[2], self.__native.find(name))
        except InputError as error:
            raise NoSuchKernel(str(error)) from None
        setattr(self, name, kernel)
        return kernel

    def __getitem__(self, name: str) -> LoadedKernel:
        kernel: LoadedKernel = getattr(self, name)
        return kernel

    def __deepcopy__(self, memo: object) -> "Kernels":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("loaded kernels cannot be pickled; call cubist.load in each process")

    def __dir__(self) -> list[str]:
        return self.__native.names()

    def __repr__(self) -> str:
        return f"<kernels {', '.join(self.__native.names())}>"


_loaded: dict[tuple[bytes, Shapes], Kernels] = {}


def load(
    source: AnyPath,
    *,
    include_dirs: AnyPath | Iterable[AnyPath] = (),
    defines: Mapping[str, object] | None = None,
    shapes: Iterable[Sequence[int | None]] = (),
) -> Kernels:
    """The kernels of a C++ file, of C++ text, or of what `cubist build --loadable` made.

    A kernel is any function whose first parameter is `Scope&`, or any export of `cubist_exports`.
    The build is cached by content, so loading again compiles only after an edit.

    `include_dirs` are searched for headers and modules. `defines` maps macros to their values.
    `shapes` are for a `cubist_exports` that takes one, with None for a dynamic extent.
    """
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs
    options = [f"-I{os.path.abspath(folder)}" for folder in folders]
    options += _definitions({} if defines is None else defines)
    all_shapes = _checked_shapes(shapes)

    if isinstance(source, str) and _is_text(source):
        path = _saved(source)
        options.append("-I.")
    else:
        path = os.fsdecode(source)
    with open(path, "rb") as file:
        contents = file.read()
    if not contents.startswith(_ELF):
        contents = _build(path, options).read_bytes()
    elif options:
        raise InputError(f"{path} is built already, so it takes no include_dirs or defines")

    key = (hashlib.sha256(contents).digest(), all_shapes)
    if key not in _loaded:
        _loaded[key] = _open(path, contents, all_shapes)
    return _loaded[key]


def plain_value(value: object) -> object:
    """What the extension reads in place of a member of an Enum, or a library's own number."""
    if isinstance(value, enum.Enum):
        return value.name
    return int(value) if isinstance(value, numbers.Integral) else plain_number(value)


def _python_names(names: list[str]) -> list[str]:
    """A struct's field is `threads`, or `config_threads` if that is taken; and `in` is `in_`."""
    counts = collections.Counter(name.rpartition(".")[2] for name in names)
    result: list[str] = []
    for name in names:
        own = name.rpartition(".")[2]
        own = own if counts[own] == 1 else name.replace(".", "_")
        while keyword.iskeyword(own) or own in result:
            own += "_"
        result.append(own)
    return result


def _definitions(defines: Mapping[str, object]) -> list[str]:
    if not isinstance(defines, Mapping):
        raise TypeError('defines maps names to values, as in {"WIDTH": 128}')
    options = []
    for name, value in defines.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"{name!r} cannot be the name of a macro")
        text = str(1 if value is None else int(value) if isinstance(value, bool) else value)
        if "\n" in text:
            raise InputError(f"the value of the macro {name} must be one line")
        options.append(f"-D{name}={text}")
    return options


def _checked_shapes(shapes: Iterable[Sequence[int | None]]) -> Shapes:
    def is_extent(extent: object) -> bool:
        return extent is None or (isinstance(extent, int) and 0 <= extent < 2**63)

    given = list(shapes)
    if not all(isinstance(shape, Sequence) and all(map(is_extent, shape)) for shape in given):
        raise InputError("each shape has whole numbers or None, as in shapes=[(None, 4096)]")
    return tuple(map(tuple, given))


def _is_text(source: str) -> bool:
    is_like_code = "\n" in source.strip() or ";" in source or source.lstrip().startswith("#include")
    return is_like_code and not os.path.isfile(source)


def _saved(text: str) -> str:
    """The text as a file among the cached builds, so that a report's lines can be looked up."""
    cache = os.fsdecode(_native.cache_folder())
    if not cache:
        raise CompileError("there is no folder for builds: set CUBIST_CACHE_DIR or HOME")
    contents = text.encode()
    path = Path(cache, "builds", f"text_{hashlib.sha256(contents).hexdigest()[:16]}.cpp").absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(contents)
    os.replace(draft.name, path)
    return str(path)


@functools.cache
def _fetch_toolchain() -> None:
    """Its progress is shown as it comes, while a build's messages wait to become an exception."""
    last_lines: collections.deque[str] = collections.deque(maxlen=10)
    with subprocess.Popen(
        [_COMMANDS / "cubist-env"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as fetch:
        for line in fetch.stderr or ():
            last_lines.append(line.decode(errors="replace"))
            print(last_lines[-1], end="", file=sys.stderr, flush=True)
    if fetch.returncode != 0:
        raise CompileError("the toolchain could not be set up:\n" + "".join(last_lines).rstrip())


def _build(path: str, options: list[str]) -> Path:
    _fetch_toolchain()
    name = os.path.join(".", path) if path.startswith("-") else path
    command = [str(_COMMANDS / "cubist"), "build", name, "--loadable", *options]
    built = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    messages = built.stderr.decode(errors="replace")
    if built.returncode != 0:
        raise CompileError(messages.rstrip() or f"the build of {path} was killed")
    print(messages, end="", file=sys.stderr)
    return Path(os.fsdecode(built.stdout.removesuffix(b"\n")))


def _open(path: str, contents: bytes, shapes: Shapes) -> Kernels:
    # An ELF file ends with its table of sections. Without that it would be mapped, and then fault.
    start, size, count = struct.unpack_from("<40xQ10xHH", contents.ljust(64, b"\xff"))
    if start + size * count > len(contents):
        raise InputError(f"cannot load {path}: it is cut short")
    # A copy under a new name: the loader would take a known name for the object that it has, and a
    # mapped file must not be written.
    with tempfile.NamedTemporaryFile(prefix=f"cubist_{len(_loaded)}_", suffix=".so") as copy:
        copy.write(contents)
        copy.flush()
        try:
            native = _native.open_kernels(os.fsencode(copy.name), [*shapes])
        except InputError as error:
            reason = str(error).replace(f"{copy.name}: ", "").replace(copy.name, path)
            if "version `CUBIST_" in reason:
                reason = "it was built for another version of Cubist; build it again with this one"
            raise InputError(f"cannot load {path}: {reason}") from None
    return Kernels(native)
