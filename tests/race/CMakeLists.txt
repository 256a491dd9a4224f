find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME "race: lines are counted by the rules, and the manual has the results"
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/counting.py")
add_test(NAME "race: a sample's kernel is emitted and simulated at any shape"
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/sample_kernel.py")
get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES LABELS race ENVIRONMENT
  "PYTHONPATH=${PROJECT_SOURCE_DIR}/bench;CUBIST_SAMPLE_KERNEL=$<TARGET_FILE:cubist-sample-kernel>")
