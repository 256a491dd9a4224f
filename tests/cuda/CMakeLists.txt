cubist_add_module(cuda_sketch INTERFACES sketch.cppm
                  IMPORTS cubist::cuda cubist::clang_cuda cubist::testing)

# It runs Clang, so it stays out of build/bin, whose programs travel to machines that have none.
cubist_add_test(cuda SOURCES opcodes.cpp sass.cpp source.cpp IMPORTS cubist::cuda_sketch)
set_target_properties(test-cuda PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

cubist_add_test(timeouts LABEL cuda SOURCES timeouts.cpp IMPORTS cubist::cuda_sketch)

# It runs Clang too, and reads the cubins in every C library of this build.
cubist_add_test(wgmma-registers LABEL cuda SOURCES wgmma_registers.cpp
                IMPORTS cubist::attention cubist::cubist cubist::cuda_sketch cubist::mutation
                        cubist::wgmma_scan)
set_target_properties(test-wgmma-registers PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
set(libraries built_gemms decode linear plans rows scalars shipped sums)
add_dependencies(test-wgmma-registers ${libraries})
list(TRANSFORM libraries REPLACE ".+" "\"$<TARGET_FILE:\\0>\"")
list(JOIN libraries , files)
set_property(SOURCE wgmma_registers.cpp PROPERTY COMPILE_DEFINITIONS "CUBIST_C_LIBRARIES=${files}")
