"""Usage: torch_ops.py FOLDER

Checks cubist_torch.py without a GPU, on the libraries and the fake driver built in FOLDER. Tensors
are on the CPU, and the driver only writes down what it is asked. Without PyTorch it exits with 77.
"""

import contextlib
import ctypes
import shutil
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

try:
    import torch
    from torch.autograd import forward_ad
except ImportError:
    print(f"skipped: {sys.executable} has no PyTorch; CUBIST_TORCH_PYTHON may name another")
    sys.exit(77)

import cubist_torch

FOLDER = Path(sys.argv[1])
STREAM = 77

# Once it is loaded, it is the libcuda.so.1 that the libraries find.
driver = ctypes.CDLL(str(FOLDER / "fake/libcuda.so.1"))
driver.fake_driver_take_calls.restype = ctypes.c_char_p

linear = cubist_torch.load(FOLDER / "liblinear.so").linear
decode = cubist_torch.load(FOLDER / "libdecode.so").decode
scalars = cubist_torch.load(FOLDER / "libscalars.so", namespace="renamed")
real_stream = cubist_torch._current_stream


def take_calls(*kinds: str) -> list[list[str]]:
    calls = [line.split() for line in driver.fake_driver_take_calls().decode().splitlines()]
    return [call for call in calls if call[0] in kinds]


def bf16(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16)


class Operators(unittest.TestCase):
    def setUp(self) -> None:
        patch = mock.patch("cubist_torch._current_stream", lambda _: contextlib.nullcontext(STREAM))
        patch.start()
        self.addCleanup(patch.stop)
        self.x, self.weight, self.out = bf16(40, 128), bf16(256, 128), bf16(40, 256)
        take_calls()

    def test_the_schema_says_what_is_written(self) -> None:
        self.assertEqual(
            str(torch.ops.linear.linear.default._schema),
            "linear::linear(Tensor a, Tensor b, Tensor(a2!) out) -> ()",
        )
        version = self.out._version
        linear(self.x, self.weight.t(), out=self.out)
        self.assertGreater(self.out._version, version)

    def test_a_call_passes_the_tensors_own_memory_and_the_stream(self) -> None:
        linear(self.x[8:], self.weight.t(), self.out[8:])
        *maps, launch = take_calls("tiled", "launch")
        extents = {int(call[1]): call[2] for call in maps}
        self.assertEqual(extents[self.x[8:].data_ptr()], "128,32")
        self.assertEqual(extents[self.weight.data_ptr()], "128,256")
        self.assertIn(self.out[8:].data_ptr(), extents)
        self.assertEqual(launch[-1], str(STREAM))

    def test_a_workspace_is_allocated(self) -> None:
        q, cache = bf16(1, 8, 1, 64), bf16(1, 2, 4096, 64)
        decode(q, cache, cache, torch.empty_like(q), 0.125, torch.tensor([9], dtype=torch.int32))
        self.assertEqual(len(take_calls("launch")), 2)

    def test_scalars_arrive_as_their_bits(self) -> None:
        for name, value, bits in [
            ("with_bool", True, 1),
            ("with_i8", -3, 2**32 - 3),
            ("with_bf16", -1.5, 0xBFC0),
            ("with_f32", 0.5, 0x3F000000),
        ]:
            getattr(scalars, name)(value, torch.zeros(1))
            self.assertEqual(int(take_calls("launch")[0][-3]), bits, name)
        with self.assertRaisesRegex(ValueError, "'lambda_' is 128, which is no torch.int8"):
            torch.ops.renamed.with_i8(128, torch.zeros(1))

    def test_a_scalar_that_its_type_cannot_hold_is_refused(self) -> None:
        for operator in (scalars.with_f32, scalars.with_bf16):
            for value in (1e300, -1e39):
                with self.assertRaisesRegex(ValueError, "cannot hold"):
                    operator(value, torch.zeros(1))
            for value in (3e38, 1e-300, torch.inf, torch.nan):
                operator(value, torch.zeros(1))
        self.assertEqual(len(take_calls("launch")), 8)

    def test_a_gradient_is_neither_lost_nor_made_wrong(self) -> None:
        weight = torch.nn.Parameter(self.weight)
        with self.assertRaisesRegex(RuntimeError, "gradient of 'b' would be lost"):
            linear(self.x, weight.t(), self.out)
        with self.assertRaisesRegex(RuntimeError, "gradient of 'out' would be made wrong"):
            linear(self.x, self.weight.t(), bf16(40, 256).requires_grad_() * 2)
        with forward_ad.dual_level(), self.assertRaisesRegex(RuntimeError, "gradient of 'a'"):
            linear(forward_ad.make_dual(self.x, bf16(40, 128)), self.weight.t(), self.out)
        with self.assertRaisesRegex(RuntimeError, "gradient of 'b'"):
            torch.compile(lambda w: linear(self.x, w.t(), self.out), fullgraph=True)(weight)
        self.assertEqual(take_calls("launch"), [])

        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                linear(self.x, weight.t(), self.out)
        self.assertEqual(len(take_calls("launch")), 2)

    def test_backward_notices_that_a_tensor_which_it_saved_was_overwritten(self) -> None:
        loss = (bf16(40, 256).requires_grad_() * self.out).sum()
        linear(self.x, self.weight.t(), self.out)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()

    def test_bad_arguments_are_refused_with_the_cause(self) -> None:
        for x, cause in [
            (self.x.half(), "'a' must have rank 2 and type torch.bfloat16"),
            (self.x.reshape([1] * 7 + [40, 128]), "but has rank 9"),
            (self.x[:5], "a has 5 rows, but out has 40"),
            (bf16(40, 256)[:, ::2], "stride 0 of a is 256"),
        ]:
            with self.assertRaisesRegex(ValueError, cause):
                linear(x, self.weight.t(), self.out)
        with (
            mock.patch("cubist_torch._current_stream", real_stream),
            self.assertRaisesRegex(ValueError, "must be on a CUDA device, but are on cpu"),
        ):
            linear(self.x, self.weight.t(), self.out)
        self.assertEqual(take_calls("launch"), [])

    def test_pytorch_accepts_the_registration(self) -> None:
        torch.library.opcheck(linear.default, (self.x, self.weight.t(), self.out))

    def test_one_compiled_graph_serves_any_m(self) -> None:
        def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            out = x.new_empty(x.shape[0], weight.shape[0])
            linear(x, weight.t(), out)
            return out

        compiled = torch.compile(layer, fullgraph=True, dynamic=True)
        compiled(self.x, self.weight)
        with torch.compiler.set_stance("fail_on_recompile"):
            for m in (16, 300):
                take_calls()
                out = compiled(bf16(m, 128), self.weight)
                self.assertIn(out.data_ptr(), [int(call[1]) for call in take_calls("tiled")])

    def test_only_a_signature_of_a_known_version_is_loaded(self) -> None:
        original = FOLDER / "liblinear.so"
        self.assertIs(cubist_torch.load(original).linear, linear)
        with self.assertRaisesRegex(ValueError, "holds no kernels"):
            cubist_torch.load(FOLDER / "fake/libcuda.so.1")
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copy(original, Path(folder, "another name.so")))
            with self.assertRaisesRegex(ValueError, "linear::linear already comes from"):
                cubist_torch.load(copy)
            newer = Path(folder, "newer.so")
            newer.write_bytes(original.read_bytes().replace(b'signature": 1', b'signature": 2'))
            with self.assertRaisesRegex(ValueError, "a signature of version 2"):
                cubist_torch.load(newer)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
