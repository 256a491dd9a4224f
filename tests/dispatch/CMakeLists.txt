cubist_add_test(dispatch SOURCES library_test.cpp table_test.cpp tuning_test.cpp
                IMPORTS cubist::cubist cubist::reference cubist::testing
                        cubist::tuning)

# The judge's GPU path, on the fake driver. It needs the build folder, so it stays out of bin/.
cubist_add_test(dispatch-driver SOURCES driver_test.cpp LABEL dispatch
                IMPORTS cubist::cubist cubist::dispatch cubist::testing ${CMAKE_DL_LIBS})
add_dependencies(test-dispatch-driver cubist_fake_driver)
set_source_files_properties(driver_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            "CUBIST_FAKE_DRIVER=\"$<TARGET_FILE:cubist_fake_driver>\"")
set_target_properties(test-dispatch-driver PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

add_test(NAME "dispatch: the benchmark's rehearsal" COMMAND cubist-dispatch-cost rehearse)
set_tests_properties("dispatch: the benchmark's rehearsal" PROPERTIES LABELS dispatch)
