"""The library's operations."""

from ._signatures import OperationFunction, operations

__all__ = [operation.name for operation in operations]
globals().update({operation.name: OperationFunction(operation) for operation in operations})
