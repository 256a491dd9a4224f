"""Functions whose plain calls on tensors run no Python."""

from typing import TypeVar

from . import _native

Own = TypeVar("Own", bound="Entry")


class Entry(_native.Entry):
    """A call goes to a shortcut in the extension, and to the method `_call` if that declines it."""

    def take_shortcut(self, shortcut: _native.Shortcut) -> None:
        self._shortcut = shortcut
        _native.set_shortcut(self, shortcut)

    def __copy__(self: Own) -> Own:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        twin.take_shortcut(self._shortcut)
        return twin

    def __deepcopy__(self: Own, memo: object) -> Own:
        return self


def traceable(entry: type[Own]) -> type[Own]:
    """Show `_call` as the `__call__` of a final class, which is what torch.compile traces."""
    _native.show_call(entry, getattr(entry, "_call"))  # noqa: B009
    return entry
