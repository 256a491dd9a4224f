# For the tests that need PyTorch. `toolchain/do check torch` creates it on first use.
name: cubist-torch
channels:
  - conda-forge
dependencies:
  - python=3.11  # the toolchain's, for which the extension is built
  - pytorch-cpu=2.13.0
  - numpy
  - pytest
