# Everything that builds, tests and lints Cubist. `toolchain/do` creates it on first use.
name: cubist
channels:
  - conda-forge
dependencies:
  # Host compiler, its standard library, and the device compiler of the build-time path.
  - clangxx=22.1.0
  - clang-tools=22.1.0
  - clangdev=22.1.0  # headers, for the Clang plugins
  - compiler-rt=22.1.0
  - lld=22.1.0
  - llvm-tools=22.1.0
  - gxx=15.2.0
  - sysroot_linux-64=2.28
  - cmake=4.4.4
  - ninja=1.13.2
  - shellcheck=0.11.0
  - ruff=0.16.9
  - mypy=2.3.0
  - doxygen=1.18.0
  # Libraries.
  - catch2=3.13.0
  - range-v3=0.12.0
  - libboost-headers=1.90.0
  - nlohmann_json=3.12.0
  - cli11=2.6.2
  - dlpack=1.3
  # The Python package, and its tests.
  - python=3.11.17
  - nanobind=2.12.0
  - scikit-build-core=1.1.1
  - pip=26.2.1
  - pytest=9.1.1
  - numpy=2.4.6
  # CUDA, without a driver.
  - cuda-version=13.0
  - cuda-nvrtc-dev=13.0.88
  - cuda-cudart-dev=13.0.96
  - cuda-driver-dev=13.0.96
  - cuda-nvcc-tools=13.0.88
  - cuda-nvvm-tools=13.0.88
  - cuda-cuobjdump=13.0.85
  - cuda-nvdisasm=13.0.85
