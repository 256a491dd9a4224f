cubist_add_module(test_operation INTERFACES shift.cppm IMPORTS cubist::operation)

cubist_add_test(operation SOURCES add_rms_norm_test.cpp call_test.cpp forms_test.cpp
                IMPORTS cubist::add_rms_norm cubist::test_operation cubist::testing)

# Captures and unloading, on the fake driver. It needs the build folder, so it stays out of bin/.
cubist_add_test(operation-driver SOURCES driver_test.cpp LABEL operation
                IMPORTS cubist::test_operation cubist::testing ${CMAKE_DL_LIBS})
add_dependencies(test-operation-driver cubist_fake_driver)
set_source_files_properties(driver_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            "CUBIST_FAKE_DRIVER=\"$<TARGET_FILE:cubist_fake_driver>\"")
set_target_properties(test-operation-driver PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
