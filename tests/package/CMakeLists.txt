cubist_add_kernels(sums SOURCES sums.cpp ARCHITECTURES 80 90a 120 WARNINGS_AS_ERRORS)
cubist_add_kernels(plans SOURCES plans.cpp ARCHITECTURES 80 90a IMPORTS cubist::ir)
foreach(library sums plans)
  target_compile_options(${library} PRIVATE -std=c99 -Wall -Wextra -Wpedantic -Wconversion -Wshadow)
  set_target_properties(${library} PROPERTIES COMPILE_WARNING_AS_ERROR ${CUBIST_WARNINGS_AS_ERRORS})
endforeach()

cubist_add_program(test-package SOURCES caller.c IMPORTS sums)
add_test(NAME "package: a C program has bad arguments refused" COMMAND test-package refusals)
add_test(NAME "package: a C program sums on the GPU" COMMAND test-package result)
get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES LABELS package SKIP_RETURN_CODE 4)

# Once a program has linked this, it is the library that dlopen("libcuda.so.1") finds. Such a program
# cannot use a real GPU, so it stays out of build/bin.
add_library(fake_driver SHARED fake_driver.cpp)
target_link_libraries(fake_driver PRIVATE cubist_cuda_headers)
cubist_set_flags(fake_driver)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/fake")
cubist_add_test(launches LABEL package SOURCES launches.cpp IMPORTS plans sums fake_driver cubist::cuda)
set_target_properties(test-launches PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

# Compiled here, once for two libraries: clang-tidy cannot follow a build folder with spaces.
add_library(spilling_kernel OBJECT spills/spills.cpp)
target_link_libraries(spilling_kernel PRIVATE cubist::cubist)
cubist_set_flags(spilling_kernel)
add_subdirectory(spills "spills in a path with spaces")
