# A sanitized library cannot be linked by the command, and another compiler's has no interfaces.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize OR NOT TARGET cubist_checker OR NOT TARGET cubist_clang_plugin)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME "checker: right kernels pass, and wrong ones fail"
         COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties("checker: right kernels pass, and wrong ones fail" PROPERTIES
  LABELS checker TIMEOUT 600 ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin")
