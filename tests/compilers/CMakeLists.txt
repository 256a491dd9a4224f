# For `toolchain/do check gcc`, which builds it with both compilers.
cubist_add_program(write-expansions SOURCES write_expansions.cpp
                   IMPORTS cubist::kernels cubist::cuda cubist::sample_gemm)
set_source_files_properties(write_expansions.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(write-expansions PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

cubist_add_test(modules LABEL conformance SOURCES modules_test.cpp
  IMPORTS cubist::cuda cubist::sample_gemm cubist::sample_grouped_fp8 cubist::sample_int4_gemm
          cubist::sample_rope_rms_norm)
