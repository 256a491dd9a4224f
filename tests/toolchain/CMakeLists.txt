# Each test_* function of these scripts is a test.
foreach(script IN ITEMS do precompiled scripts)
  set(path "${CMAKE_CURRENT_SOURCE_DIR}/${script}.sh")
  cubist_tests_in(functions "${path}")
  foreach(function IN LISTS functions)
    string(REPLACE "_" " " name "${script}: ${function}")
    add_test(NAME "${name}" COMMAND "${path}" test_${function} "${PROJECT_BINARY_DIR}")
    set_tests_properties("${name}" PROPERTIES LABELS toolchain SKIP_RETURN_CODE 77 TIMEOUT 300)
  endforeach()
endforeach()

cubist_add_test(toolchain
                SOURCES checkpoints.cpp command.cpp command_arguments.cpp command_operations.cpp
                        parameters.cpp reference.cpp safetensors.cpp
                IMPORTS cubist::lowering cubist::reference cubist::safetensors cubist::testing)
cubist_add_program(own-command SOURCES own_command.cpp IMPORTS cubist::command cubist::operation)
set_source_files_properties(own_command.cpp PROPERTIES COMPILE_OPTIONS -O0)
add_dependencies(test-toolchain cubist own-command)

add_library(cubist_old_driver MODULE old_driver.c)
# Callers declare the driver's types for themselves. As with the real one, UBSan must not compare them.
target_compile_options(cubist_old_driver PRIVATE $<$<C_COMPILER_ID:Clang>:-fno-sanitize=function>)
add_dependencies(test-toolchain cubist_old_driver)
set_source_files_properties(command.cpp PROPERTIES COMPILE_DEFINITIONS
                            "CUBIST_OLD_DRIVER=\"$<TARGET_FILE:cubist_old_driver>\"")
