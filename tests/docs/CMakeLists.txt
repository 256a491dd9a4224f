# The manual's examples are compiled, and never run.
set(sources language.cpp library.cpp operations.cpp)
add_library(cubist_examples OBJECT ${sources})
target_link_libraries(cubist_examples PRIVATE cubist::kernels cubist::safetensors cubist::untyped)
cubist_set_flags(cubist_examples)
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS
                            "-O0;-Wno-unused-variable;-Wno-unused-result;-Wno-shadow")
add_library(cubist_c_example OBJECT shipping.c)
target_link_libraries(cubist_c_example PRIVATE sums)
cubist_set_flags(cubist_c_example)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME "docs: every example is compiled"
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/check_examples.py")
add_test(NAME "docs: the API reference is up to date"
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/api_index.py" --check)
add_test(NAME "docs: every link leads somewhere"
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/check_links.py")
add_test(NAME "docs: the table of imports is true"
         COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/check_imports.py")
get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES LABELS docs)
