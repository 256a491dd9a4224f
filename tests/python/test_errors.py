"""A wrong call raises one exception that names the cause."""

import pickle
import sys
from collections.abc import Callable

import numpy as np
import pytest

import cubist
from cubist import InputError

x = np.ones((4, 8), np.float32)
frozen = np.broadcast_to(x, x.shape)


class Elsewhere:
    def __init__(self, device_type: int, capsule: object = None) -> None:
        self.__dlpack_device__ = lambda: (device_type, 0)
        self.__dlpack__ = lambda **options: capsule


MISTAKES = [
    (lambda: cubist.softmax([1.0, 2.0]), TypeError, "softmax: 'x', of type list, .* not an array"),
    (lambda: cubist.softmax(None), TypeError, "'x', of type NoneType"),
    (lambda: cubist.softmax(x, out=True), TypeError, "'out', of type bool"),
    (lambda: cubist.softmax(x.astype(">f4")), TypeError, "native byte order"),
    (lambda: cubist.softmax(x.astype(object)), TypeError, "cannot be read through DLPack"),
    (lambda: cubist.softmax(np.ma.array(x)), TypeError, "its mask would be ignored"),
    (lambda: cubist.softmax(Elsewhere(1, "text")), TypeError, "gave a str, not a capsule"),
    (lambda: cubist.softmax(x.astype(np.complex64)), InputError, "softmax: 'x': .* no type"),
    (lambda: cubist.softmax(x.astype(np.float64)), InputError, "f64"),
    (lambda: cubist.softmax(x[::-1]), InputError, "softmax: 'x': .* negative"),
    (lambda: cubist.softmax(x.reshape([1] * 7 + [4, 8])), InputError, "0 to 8 axes"),
    (lambda: cubist.softmax(x, out=frozen), InputError, "writes 'out', but .* read-only"),
    (lambda: cubist.softmax(x, out=x[:2]), InputError, r"shape \[4, 8\]"),
    (lambda: cubist.softmax(x[:3], out=x[1:]), InputError, "overlap"),
    (lambda: cubist.softmax(x, axis=0), TypeError, "unexpected keyword argument 'axis'.*swapaxes"),
    (lambda: cubist.sum(x, dim=0), TypeError, r"'dim'; use cubist.reduce\(x, axis="),
    (lambda: cubist.scan(x, dim=0), TypeError, "'dim'; it is called 'axis'"),
    (lambda: cubist.reduce(x, axis=None), InputError, r"axis cannot be None.*x.reshape\(-1\)"),
    (lambda: cubist.rms_norm(x, eps=None), InputError, "eps cannot be None.*default, 1e-05"),
    (lambda: cubist.matmul(x, x[0]), InputError, "give a vector a second one"),
    (lambda: cubist.softmax(x, out_dtype="half"), TypeError, "'half' is not one of"),
    (lambda: cubist.softmax(x, out=x, out_dtype="f16"), InputError, "out_dtype is f16, but out"),
    (lambda: cubist.softmax(x, stream="fast"), TypeError, "stream is one of"),
    (lambda: cubist.softmax(x, stream=12345), InputError, "not the handle of a CUDA stream"),
    (lambda: cubist.softmax(Elsewhere(10)), InputError, "neither on the host nor on a CUDA"),
    (lambda: cubist.matmul(x, Elsewhere(2)), InputError, "'b': it is on GPU 0, but 'a' is on the"),
    (lambda: cubist.matmul(x), TypeError, "missing 1 required positional argument: 'b'"),
    (lambda: cubist.matmul(x, x), InputError, r"\[4, 8\]"),
    (lambda: cubist.matmul(x, x.T.astype(np.float16)), InputError, "f16"),
    (lambda: cubist.matmul(x, x.T, beta=1), InputError, "^[^-]*beta"),
    (lambda: cubist.matmul(x, x.T, epilogue="tanh"), InputError, "one of linear, relu"),
    (lambda: cubist.matmul(x, x.T, epilogue="\ud800"), UnicodeError, "surrogates"),
    (lambda: cubist.matmul(x, x.T, alpha=x), TypeError, "matmul's alpha cannot be array"),
    (lambda: cubist.reduce(x, axis=2**70), TypeError, "reduce's axis cannot be"),
    (lambda: cubist.reduce(x, axis=1.0), InputError, "axis is a whole number"),
    (lambda: cubist.pool(x, window=(1, 2, 3)), InputError, "window is 2 whole numbers"),
    (lambda: cubist.simulator(arch="sm_10").__enter__(), InputError, "sm_10"),
    (lambda: cubist.simulator(seed=-1).__enter__(), InputError, "a seed is from 0"),
    (lambda: cubist.with_backward(print, print), TypeError, "neither a loaded kernel nor"),
    (lambda: cubist.with_backward(cubist.gelu, lambda y: y), TypeError, "'y' is none of these"),
    (lambda: cubist.with_backward(cubist.gelu, lambda x: x), TypeError, "takes no gradient"),
]


@pytest.mark.parametrize(("call", "error", "words"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_mistake(call: Callable[[], object], error: type[Exception], words: str) -> None:
    with pytest.raises(error, match=words):
        call()
    assert (x == 1).all()


def test_a_type_that_numpy_lacks(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delitem(sys.modules, "ml_dtypes", raising=False)
    with pytest.raises(InputError, match="bf16, which NumPy lacks; import ml_dtypes"):
        cubist.softmax(x, out_dtype="bf16")


def overflow() -> cubist.HazardError:
    with pytest.raises(cubist.HazardError) as raised:
        cubist.sum(np.full(4, 2**30, np.int32), out_dtype="i32")
    return raised.value


def test_a_hazard_carries_its_report() -> None:
    error = pickle.loads(pickle.dumps(overflow()))
    assert isinstance(error, cubist.Error)
    assert "assertion" in error.hazard
    assert str(error) == error.report
    assert error.kernel in error.report
    assert ".cpp" in error.report


def test_the_simulator_is_chosen_for_a_with_statement() -> None:
    with cubist.simulator(seed=7), cubist.simulator(sm_count=1):
        assert overflow().seed == 7
    assert overflow().seed == 0
