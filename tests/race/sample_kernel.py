"""Tests cubist-sample-kernel, the program through which bench/against_triton.py runs samples."""

import os
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

ROWS = "bf16:2,4:4,1"


class SampleKernel(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def call(self, verb: str, sample: str, *words: str) -> subprocess.CompletedProcess[str]:
        command = [os.environ["CUBIST_SAMPLE_KERNEL"], verb, sample, str(self.folder), *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_simulate_writes_the_result(self) -> None:
        (self.folder / "0").write_bytes(bytes(16))
        (self.folder / "1").write_bytes(bytes(16))
        self.assertEqual(self.call("simulate", "softmax", ROWS, ROWS).stderr, "")
        quarter = struct.pack("<f", 0.25)[2:]
        self.assertEqual((self.folder / "1").read_bytes(), quarter * 8)

    def test_emit_writes_a_library(self) -> None:
        self.assertEqual(self.call("emit", "softmax", ROWS, ROWS).stderr, "")
        self.assertIn(" sample(", (self.folder / "kernel.h").read_text())

    def test_mistakes_are_named(self) -> None:
        for words, message in [
            (["hardmax"], "there is no sample hardmax"),
            (["softmax", "bf17:2:1"], "'bf17:2:1' is no tensor"),
        ]:
            done = self.call("emit", *words)
            self.assertEqual(done.returncode, 2)
            self.assertIn(message, done.stderr)


if __name__ == "__main__":
    unittest.main()
