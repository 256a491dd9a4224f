if(NOT TARGET cubist_staging_check)
  return()
endif()

cubist_add_module(staging_check_helpers INTERFACES helpers.cppm IMPORTS cubist::cubist)

add_library(cubist_accepted_staging OBJECT accepted.cpp)
target_link_libraries(cubist_accepted_staging PRIVATE cubist::staging_check_helpers)
cubist_set_flags(cubist_accepted_staging)

# Clang's -verify compares the errors with the file's `expected-error` comments. Each file is
# compiled against the modules that the build of accepted.cpp used.
separate_arguments(flags NATIVE_COMMAND "${CMAKE_CXX_FLAGS}")
foreach(file accepted.cpp refused.cpp refused_in_a_module.cppm)
  add_test(NAME "staging check: ${file}"
           COMMAND "${CMAKE_CXX_COMPILER}" ${flags} -std=c++20 -fsyntax-only -w -ferror-limit=0
                   "-fplugin=$<TARGET_FILE:cubist_clang_plugin>"
                   -Xclang -verify -Xclang -verify-ignore-unexpected=note
                   "@$<TARGET_OBJECTS:cubist_accepted_staging>.modmap"
                   "${CMAKE_CURRENT_SOURCE_DIR}/${file}"
           WORKING_DIRECTORY "${CMAKE_BINARY_DIR}")
  set_tests_properties("staging check: ${file}" PROPERTIES LABELS errors)
endforeach()
