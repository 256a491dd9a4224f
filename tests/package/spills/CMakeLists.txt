# The test builds these, to see what the build says.
cubist_add_kernels(spills_allowed SOURCES $<TARGET_OBJECTS:spilling_kernel> ARCHITECTURES 80)
cubist_add_kernels(spills_refused SOURCES $<TARGET_OBJECTS:spilling_kernel> ARCHITECTURES 80
                   WARNINGS_AS_ERRORS)
set_target_properties(spills_allowed spills_refused PROPERTIES EXCLUDE_FROM_ALL ON)
set(generators spills_allowed_generator spills_refused_generator)
set_target_properties(${generators} PROPERTIES LINKER_LANGUAGE CXX)
set_property(TARGET ${generators} PROPERTY EXCLUDE_FROM_ALL)  # built with the other tests

add_test(NAME "package: a spill is a warning, or with WARNINGS_AS_ERRORS an error that leaves no file"
         COMMAND "${CMAKE_COMMAND}" "-Dbuild=${CMAKE_BINARY_DIR}" "-Dfolder=${CMAKE_CURRENT_BINARY_DIR}"
                 -P "${CMAKE_CURRENT_SOURCE_DIR}/check.cmake")
get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties("${tests}" PROPERTIES LABELS package RESOURCE_LOCK build_folder)
