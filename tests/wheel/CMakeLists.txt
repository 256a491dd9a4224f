# Python cannot load a sanitized library.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize OR NOT CUBIST_BUILD_PYTHON)
  return()
endif()

foreach(name "this build packed by pip works in a fresh venv without and with the toolchain"
             "the source distribution holds every tracked file"
             "pip builds with the versions that the toolchain pins")
  string(MAKE_C_IDENTIFIER "test ${name}" function)
  add_test(NAME "wheel: ${name}"
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/installs.sh" ${function} "${PROJECT_BINARY_DIR}")
  set_tests_properties("wheel: ${name}" PROPERTIES
                       LABELS wheel RESOURCE_LOCK build_folder SKIP_RETURN_CODE 77 TIMEOUT 900)
endforeach()
