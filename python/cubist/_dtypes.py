"""Element types and numbers, as the array libraries spell them."""

import numbers

# Cubist's name for each type, and the one that NumPy, PyTorch, CuPy and JAX share.
COMMON_NAMES = {
    "bool": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "u16": "uint16",
    "u32": "uint32",
    "u64": "uint64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}
_OWN_NAMES = {common: own for own, common in COMMON_NAMES.items()} | {
    own: own for own in COMMON_NAMES
}


def name_of(dtype: object) -> str:
    """Cubist's name for a type that is given by either name, or as a library's own object."""
    spelling = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if spelling not in _OWN_NAMES:
        raise TypeError(
            f"{dtype!r} is not one of Cubist's element types: {', '.join(COMMON_NAMES)}"
        )
    return _OWN_NAMES[spelling]


def plain_number(value: object) -> bool | int | float | None:
    """The Python number for one such as numpy.float32(2); None for any other object."""
    if type(value).__name__ == "bool":
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else None
    return float(value) if isinstance(value, numbers.Real) else None
