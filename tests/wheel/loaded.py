"""Calls the kernel of scale.cpp, in the current folder."""

import numpy as np

import cubist

x = np.arange(300, dtype=np.float32)
y = np.zeros_like(x)
cubist.load("scale.cpp").scale(x, y)
np.testing.assert_array_equal(y, 2 * x)
print("the loaded kernel is right")
