# check_examples.py says how a page's examples are compiled and run.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(here "${CMAKE_CURRENT_SOURCE_DIR}")

add_test(NAME "docs: every example compiles or runs as printed"
         COMMAND Python3::Interpreter "${here}/check_examples.py")
add_test(NAME "docs: every link leads somewhere" COMMAND Python3::Interpreter "${here}/check_links.py")
add_test(NAME "docs: the installed manual has its samples and no dead link"
         COMMAND "${here}/installed.sh" "${CMAKE_COMMAND}" "${Python3_EXECUTABLE}"
                 "${PROJECT_BINARY_DIR}/docs/cmake_install.cmake" "${CMAKE_INSTALL_DOCDIR}")
add_test(NAME "docs: the checks refuse mistakes"
         COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider "${here}/test_checks.py")
add_test(NAME "docs: the API reference is up to date"
         COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/toolchain/api_reference.py" --check)
add_test(NAME "docs: the figures are up to date"
         COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/bench/figures.py" --check)
add_test(NAME "docs: the table of imports is true"
         COMMAND Python3::Interpreter "${here}/check_imports.py")

get_property(tests DIRECTORY PROPERTY TESTS)
set(paths "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin"
          "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
set_tests_properties(${tests} PROPERTIES LABELS docs ENVIRONMENT_MODIFICATION "${paths}")
