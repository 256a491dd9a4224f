set(sources attention.cpp catalogue.cpp conv.cpp lowering.cpp matmuls.cpp memory.cpp mutants.cpp
            reasons.cpp sample_grouped_fp8.cpp sample_int4_gemm.cpp sample_rope_rms_norm.cpp
            subject.cpp survey.cpp tile_lessons.cpp)
get_property(tile_samples GLOBAL PROPERTY CUBIST_TILE_SAMPLES)
cubist_add_module(mutation
  INTERFACES mutation.cppm SOURCES ${sources}
  IMPORTS cubist::cubist
  USES cubist::attention cubist::conv cubist::lowering cubist::matmul cubist::memory_kernels
       cubist::reference_attention cubist::reference_memory cubist::sample_gemm
       cubist::sample_grouped_fp8 cubist::sample_int4_gemm cubist::sample_rope_rms_norm
       ${tile_samples})
set_source_files_properties(${sources} main.cpp PROPERTIES COMPILE_OPTIONS -O0)

cubist_add_program(cubist-mutate SOURCES main.cpp IMPORTS cubist::mutation)

add_test(NAME "mutation: a sample of mutants is reported, and no unmutated kernel is"
         COMMAND cubist-mutate check --sample 60 --seeds 1 WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
set_tests_properties("mutation: a sample of mutants is reported, and no unmutated kernel is"
                     PROPERTIES LABELS mutation TIMEOUT 600)
cubist_add_test(mutation SOURCES mutation.cpp IMPORTS cubist::mutation cubist::cubist cubist::testing)
