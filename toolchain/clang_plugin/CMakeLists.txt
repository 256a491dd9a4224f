# The plugin is loaded by the compiler that builds it, which takes that Clang's own headers.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_folder)
find_path(CUBIST_CLANG_INCLUDE_DIR clang/Frontend/FrontendPluginRegistry.h
          PATHS "${compiler_folder}/../include" NO_DEFAULT_PATH)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR NOT CUBIST_CLANG_INCLUDE_DIR)
  message(STATUS "The compiler is no Clang with its headers, so Cubist's staging check is off")
  return()
endif()

set(CMAKE_CXX_FLAGS "${CUBIST_PLAIN_CXX_FLAGS}")
set(folder "${PROJECT_BINARY_DIR}/${CUBIST_LIBRARY_FOLDER}")
add_library(cubist_clang_plugin MODULE kernel_list.cpp plugin.cpp)
target_include_directories(cubist_clang_plugin SYSTEM PRIVATE "${CUBIST_CLANG_INCLUDE_DIR}")
# Clang may have been built without type information, and no sanitizer runs inside it.
target_compile_options(cubist_clang_plugin PRIVATE -O0 -fno-rtti -fno-sanitize=all)
target_link_options(cubist_clang_plugin PRIVATE -fno-sanitize=all)
set_target_properties(cubist_clang_plugin PROPERTIES CXX_SCAN_FOR_MODULES OFF
                      LIBRARY_OUTPUT_DIRECTORY "${folder}")
cubist_set_flags(cubist_clang_plugin)

# A compile waits for a custom target that it depends on, but not for the link of a library.
add_custom_target(cubist_staging_check)
add_dependencies(cubist_staging_check cubist_clang_plugin)
set_target_properties(cubist_staging_check PROPERTIES
                      OPTION "$<$<COMPILE_LANGUAGE:CXX>:-fplugin=${folder}/libcubist_clang_plugin.so>")
