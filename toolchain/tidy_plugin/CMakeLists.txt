# toolchain/lint loads it if it was built, which takes Clang's own headers.
find_path(CUBIST_CLANG_INCLUDE_DIR clang/Frontend/FrontendPluginRegistry.h)
if(CUBIST_CLANG_INCLUDE_DIR)
  set(CMAKE_CXX_FLAGS "${CUBIST_PLAIN_CXX_FLAGS}")
  add_library(cubist_tidy_plugin MODULE own_code.cpp)
  target_include_directories(cubist_tidy_plugin SYSTEM PRIVATE "${CUBIST_CLANG_INCLUDE_DIR}")
  # Clang may have been built without type information, and no sanitizer runs inside clang-tidy.
  target_compile_options(cubist_tidy_plugin PRIVATE -O0 -fno-rtti -fno-sanitize=all)
  target_link_options(cubist_tidy_plugin PRIVATE -fno-sanitize=all)
  set_target_properties(cubist_tidy_plugin PROPERTIES CXX_SCAN_FOR_MODULES OFF
                        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lint")
  cubist_set_flags(cubist_tidy_plugin)
endif()
