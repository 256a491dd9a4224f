"""The library's operations."""

from ._signatures import operations, python_function

__all__ = [operation.name for operation in operations]
globals().update({operation.name: python_function(operation) for operation in operations})
