cubist_add_module(sample_gemm INTERFACES gemm_kernel.cppm IMPORTS cubist::cubist)
cubist_add_module(sample_timing INTERFACES timing.cppm IMPORTS cubist::cubist)

# cubist_add_sample(name [libraries...]): build/bin/sample-<name>, which checks its own result.
function(cubist_add_sample name)
  cubist_add_program(sample-${name} SOURCES ${name}.cpp IMPORTS cubist::cubist ${ARGN})
  add_test(NAME "samples: ${name}" COMMAND sample-${name})
  set_tests_properties("samples: ${name}" PROPERTIES LABELS samples)
endfunction()

cubist_add_sample(scale_rows)
cubist_add_sample(gemm cubist::sample_gemm cubist::reference)
cubist_add_sample(grouped_fp8 cubist::sample_timing cubist::reference)
cubist_add_sample(int4_gemm cubist::sample_timing cubist::reference)
cubist_add_sample(rope_rms_norm cubist::sample_timing cubist::reference)

cubist_add_program(cubist-demo SOURCES demo.cpp IMPORTS cubist::matmul cubist::reference)
add_test(NAME "samples: demo" COMMAND cubist-demo)
set_tests_properties("samples: demo" PROPERTIES LABELS samples)
