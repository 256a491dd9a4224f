cubist_add_kernel_module(lowering
  INTERFACES lowering.cppm parts.cppm
  SOURCES
    calls.cpp conv_tiles.cpp elementwise.cpp embedding.cpp fusion.cpp lowering.cpp products.cpp
    single_ops.cpp
  IMPORTS cubist::attention cubist::conv cubist::gelu cubist::graph cubist::matmul
          cubist::memory_kernels)
