cubist_add_module(conformance
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS cubist::cubist cubist::testing
  USES Catch2::Catch2)

cubist_add_test(conformance
  SOURCES atomics.cpp barriers.cpp control.cpp copies.cpp debugging.cpp floats.cpp integers.cpp
          lines.cpp programs.cpp promotions.cpp sizes.cpp staging.cpp structs.cpp tensor_cores.cpp
          float_atomics.cpp tensors.cpp tma.cpp warps.cpp
  IMPORTS cubist::conformance)
