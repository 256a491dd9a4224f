cubist_add_kernels(sums SOURCES sums.cpp ARCHITECTURES 80 90a 120 WARNINGS_AS_ERRORS)
cubist_add_kernels(plans SOURCES plans.cpp ARCHITECTURES 80 86 90a IMPORTS cubist::ir)
cubist_add_kernels(linear SHARED SOURCES linear.cpp IMPORTS cubist::matmul
                   ARCHITECTURES 80 90a SHAPES dynamic,256,128 16,256,128 WARNINGS_AS_ERRORS)
cubist_add_kernels(decode SHARED SOURCES decode.cpp IMPORTS cubist::attention
                   ARCHITECTURES 90a SHAPES 1,4096 2,3072 LINE_INFO WARNINGS_AS_ERRORS)
cubist_add_kernels(norms SOURCES norms.cpp IMPORTS cubist::memory_kernels ARCHITECTURES 90a
                   WARNINGS_AS_ERRORS)
cubist_add_kernels(scalars SHARED SOURCES scalars.cpp ARCHITECTURES 90a)
foreach(library sums plans linear decode norms scalars)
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
# Callers declare the driver's types for themselves. As with the real one, UBSan must not compare them.
target_compile_options(fake_driver PRIVATE $<$<C_COMPILER_ID:Clang>:-fno-sanitize=function>)
target_link_libraries(fake_driver PRIVATE cubist_cuda_headers)
cubist_set_flags(fake_driver)
# A Python that loads it may have loaded an older C++ library already.
target_link_options(fake_driver PRIVATE "$<$<CONFIG:Release>:-static-libstdc++;-Wl,--exclude-libs,ALL>")
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/fake")
cubist_add_test(launches LABEL package SOURCES launches.cpp symbols.cpp types.cpp
                IMPORTS plans sums fake_driver cubist::cuda dlpack::dlpack)
set(layers linear decode norms quantise)
set(layer_sources linear.cpp decode.cpp norms.cpp ../../samples/operation/exports.cpp)
cubist_add_test(layers LABEL package SOURCES layers.cpp ${layer_sources}
                IMPORTS linear decode norms shipped_quantise fake_driver cubist::attention
                        cubist::matmul cubist::memory_kernels cubist::sample_quantise
                        cubist::reference_attention)
foreach(layer source IN ZIP_LISTS layers layer_sources)
  set_property(SOURCE ${source} PROPERTY COMPILE_DEFINITIONS
               "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,test-layers>:cubist_exports=${layer}_exports>")
endforeach()
set_target_properties(test-launches test-layers PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

# Compiled here, once for two libraries: clang-tidy cannot follow a build folder with spaces.
add_library(spilling_kernel OBJECT spills/spills.cpp)
target_link_libraries(spilling_kernel PRIVATE cubist::cubist)
cubist_set_flags(spilling_kernel)
add_subdirectory(spills "spills in a path with spaces")
add_subdirectory(tables)

# The sources of the projects in consumers/, compiled here too so that clang-tidy sees them.
set(ROW_SHAPES dynamic,64)
add_subdirectory(consumers/kernels/rows)
cubist_add_kernels(shipped SOURCES consumers/modules/exports.cpp IMPORTS cubist::sample_gemm
                   ARCHITECTURES 90a)
add_library(consumer_mains OBJECT consumers/kernels/main.cpp consumers/modules/command.cpp
                                  consumers/modules/host.c consumers/modules/main.cpp
                                  consumers/modules/squares.cpp)
target_link_libraries(consumer_mains PRIVATE rows shipped sums cubist::command cubist::sample_gemm
                                             cubist::sample_quantise)
cubist_set_flags(consumer_mains)

# A sanitized library can be neither linked by a plain project nor loaded by Python.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize OR NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(archive "${CMAKE_CURRENT_BINARY_DIR}/archive/cubist")
add_test(NAME "package: CPack makes an archive"
         COMMAND "${CMAKE_CPACK_COMMAND}" -B "${CMAKE_CURRENT_BINARY_DIR}/archive" -D CPACK_PACKAGE_FILE_NAME=cubist
         WORKING_DIRECTORY "${PROJECT_BINARY_DIR}")
set_tests_properties("package: CPack makes an archive" PROPERTIES
                     LABELS package FIXTURES_SETUP archive RESOURCE_LOCK build_folder)
foreach(script consumers new_project one_file)
  set(path "${CMAKE_CURRENT_SOURCE_DIR}/${script}.sh")
  cubist_tests_in(functions "${path}")
  foreach(function IN LISTS functions)
    string(REPLACE "_" " " name "package: ${function}")
    add_test(NAME "${name}"
             COMMAND "${path}" test_${function} "${archive}.tar.gz" "$<TARGET_FILE_DIR:fake_driver>")
    set_tests_properties("${name}" PROPERTIES
                         LABELS package FIXTURES_REQUIRED archive SKIP_RETURN_CODE 77 TIMEOUT 900)
  endforeach()
endforeach()

add_test(NAME "package: PyTorch calls libraries as operators"
         COMMAND sh -c [["${CUBIST_TORCH_PYTHON:-python3}" "$@"]] --
                 "${CMAKE_CURRENT_SOURCE_DIR}/torch_ops.py" "${CMAKE_CURRENT_BINARY_DIR}")
set_tests_properties("package: PyTorch calls libraries as operators" PROPERTIES
  LABELS "package;torch" SKIP_RETURN_CODE 77 ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/toolchain/python")
