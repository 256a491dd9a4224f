"""What a user without a compiler does first."""

import numpy as np

import cubist

# Small integers, whose products and sums are exact.
random = np.random.default_rng(0)
a = random.integers(-3, 4, (48, 32)).astype(np.float16)
b = random.integers(-3, 4, (32, 40)).astype(np.float16)
np.testing.assert_array_equal(cubist.matmul(a, b), a @ b)
print("the matmul is right")
