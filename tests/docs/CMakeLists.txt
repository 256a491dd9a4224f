find_package(Python3 REQUIRED COMPONENTS Interpreter)

# add_docs_test(name argument...): runs Python with the arguments, in this folder of the checkout.
function(add_docs_test name)
  add_test(NAME "docs: ${name}" COMMAND Python3::Interpreter ${ARGN}
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties("docs: ${name}" PROPERTIES LABELS docs)
endfunction()

add_docs_test("every link leads somewhere" check_links.py)
add_docs_test("the table of imports is true" check_imports.py)
add_docs_test("the API reference is up to date" ../../toolchain/api_reference.py --check)
add_docs_test("the figures are up to date" ../../bench/figures.py --check)

# The rest use the package as it is installed. A plain program cannot link a sanitized one.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize OR NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME "docs: the package installs"
         COMMAND sh -c [[rm -rf "$3" && "$1" --install "$2" --prefix "$3"]] --
                 "${CMAKE_COMMAND}" "${PROJECT_BINARY_DIR}" "${prefix}")
set_tests_properties("docs: the package installs" PROPERTIES
                     LABELS docs FIXTURES_SETUP installed_manual RESOURCE_LOCK build_folder)

function(add_installed_docs_test name)
  add_docs_test("${name}" ${ARGN})
  set(environment "PATH=path_list_prepend:${prefix}/bin"
                  "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
  set_tests_properties("docs: ${name}" PROPERTIES FIXTURES_REQUIRED installed_manual
                       ENVIRONMENT_MODIFICATION "${environment}")
endfunction()

set(manual "${prefix}/${CMAKE_INSTALL_DOCDIR}")
add_installed_docs_test("the installed manual has no dead link" check_links.py "${manual}")
add_installed_docs_test("every example compiles or runs as printed"
                        check_examples.py --samples "${manual}/samples")
add_installed_docs_test("the checks refuse mistakes" -m pytest -q -p no:cacheprovider test_checks.py)
