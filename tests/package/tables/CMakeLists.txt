# The test builds this, with tables that it writes.
cubist_add_kernels(tabled SOURCES "${PROJECT_SOURCE_DIR}/samples/operation/exports.cpp"
                   IMPORTS cubist::sample_quantise ARCHITECTURES 90a
                   TABLES "${CMAKE_CURRENT_BINARY_DIR}/tuned.json")
set_target_properties(tabled PROPERTIES EXCLUDE_FROM_ALL ON)
set_property(TARGET tabled_generator PROPERTY EXCLUDE_FROM_ALL)  # built with the other tests

set(name "package: a library takes the winner of its TABLES, and a missing or damaged one is an error")
add_test(NAME "${name}"
         COMMAND "${CMAKE_COMMAND}" "-Dbuild=${CMAKE_BINARY_DIR}" "-Dfolder=${CMAKE_CURRENT_BINARY_DIR}"
                 "-Dtuner=$<TARGET_FILE:lesson-23_operation>" -P "${CMAKE_CURRENT_SOURCE_DIR}/check.cmake")
set_tests_properties("${name}" PROPERTIES LABELS package RESOURCE_LOCK build_folder)
