cubist_add_module(sample_gemm INTERFACES gemm_kernel.cppm IMPORTS cubist::cubist)
cubist_add_module(sample_timing INTERFACES timing.cppm IMPORTS cubist::cubist)
cubist_add_module(sample_lesson INTERFACES lesson.cppm
                  IMPORTS cubist::reference cubist::sample_timing)

# cubist_add_sample(name [libraries...]): build/bin/sample-<name>, which checks its own result.
function(cubist_add_sample name)
  cubist_add_program(sample-${name} SOURCES ${name}.cpp IMPORTS cubist::cubist ${ARGN})
  add_test(NAME "samples: ${name}" COMMAND sample-${name})
  set_tests_properties("samples: ${name}" PROPERTIES LABELS samples)
endfunction()

# cubist_add_lesson(NN_name [libraries...]): build/bin/lesson-<NN_name>, likewise.
function(cubist_add_lesson name)
  cubist_add_program(lesson-${name} SOURCES ${name}.cpp IMPORTS cubist::sample_lesson ${ARGN})
  # A lesson's own code only expands kernels, so optimising it would slow the build for nothing.
  set_source_files_properties(${name}.cpp PROPERTIES COMPILE_OPTIONS -O0)
  add_test(NAME "samples: ${name}" COMMAND lesson-${name})
  set_tests_properties("samples: ${name}" PROPERTIES LABELS samples)
endfunction()

cubist_add_lesson(01_vector_add)
cubist_add_lesson(02_staging cubist::inspect)
cubist_add_lesson(03_bank_conflicts cubist::inspect)
cubist_add_lesson(04_reductions)
cubist_add_lesson(05_tensor_cores)
cubist_add_lesson(06_async_loader cubist::components)
cubist_add_lesson(07_tma_and_roles cubist::inspect cubist::sample_gemm)
cubist_add_lesson(08_store_executor cubist::components)
cubist_add_lesson(09_epilogue cubist::components)
cubist_add_lesson(10_race_and_deadlock cubist::inspect)
cubist_add_lesson(12_tuning cubist::dispatch)
cubist_add_lesson(13_graph cubist::lowering)

add_subdirectory(operation)
add_subdirectory(tiles)
add_subdirectory(models)
cubist_add_sample(scale_rows)

# These keep their kernels in modules, which tests/mutation imports too.
foreach(name IN ITEMS grouped_fp8 int4_gemm rope_rms_norm)
  cubist_add_module(sample_${name} INTERFACES ${name}_kernel.cppm IMPORTS cubist::cubist)
  set_source_files_properties(${name}_kernel.cppm PROPERTIES COMPILE_OPTIONS -O0)
  cubist_add_sample(${name} cubist::sample_${name} cubist::sample_timing cubist::reference)
endforeach()

cubist_add_program(cubist-demo SOURCES demo.cpp IMPORTS cubist::matmul cubist::reference)
add_test(NAME "samples: demo" COMMAND cubist-demo)
set_tests_properties("samples: demo" PROPERTIES LABELS samples)
