cubist_add_test(runtime
                SOURCES bench.cpp guest.cpp launch.cpp peers.cpp reach.cpp streams.cpp tensors.cpp
                        unwritten.cpp
                IMPORTS cubist::bench_toolbox cubist::cubist cubist::memory_kernels cubist::reference
                        cubist::dlpack cubist::testing cubist_cuda_headers ${CMAKE_DL_LIBS})

add_library(cubist_fake_driver MODULE fake_driver.cpp)
target_link_libraries(cubist_fake_driver PRIVATE cubist_cuda_headers)
cubist_set_flags(cubist_fake_driver)

cubist_add_test(runtime-driver SOURCES cache.cpp driver.cpp driver_devices.cpp driver_memory.cpp
                LABEL runtime IMPORTS cubist::ir cubist::testing ${CMAKE_DL_LIBS})
add_dependencies(test-runtime-driver cubist_fake_driver)
set_source_files_properties(driver.cpp driver_devices.cpp driver_memory.cpp
                            PROPERTIES COMPILE_DEFINITIONS
                            "CUBIST_FAKE_DRIVER=\"$<TARGET_FILE:cubist_fake_driver>\"")
# It needs the build folder and no GPU, so it stays out of bin/ and thus out of the bundle.
set_target_properties(test-runtime-driver PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

cubist_add_test(threads SOURCES threads.cpp LABEL runtime
                IMPORTS cubist::cubist cubist::testing ${CMAKE_DL_LIBS})
add_dependencies(test-threads cubist_fake_driver)
set_source_files_properties(threads.cpp PROPERTIES COMPILE_DEFINITIONS
                            "CUBIST_FAKE_DRIVER=\"$<TARGET_FILE:cubist_fake_driver>\"")
set_target_properties(test-threads PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
