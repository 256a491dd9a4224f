cubist_add_module(cuda_sketch INTERFACES sketch.cppm
                  IMPORTS cubist::cuda cubist::clang_cuda cubist::testing)

# It runs Clang, so it stays out of build/bin, whose programs travel to machines that have none.
cubist_add_test(cuda SOURCES opcodes.cpp sass.cpp source.cpp IMPORTS cubist::cuda_sketch)
set_target_properties(test-cuda PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

cubist_add_test(timeouts LABEL cuda SOURCES timeouts.cpp IMPORTS cubist::cuda_sketch)
