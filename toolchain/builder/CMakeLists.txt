cubist_add_module(builder
  INTERFACES builder.cppm cache.cppm package.cppm product.cppm sources.cppm
  SOURCES builder.cpp cache.cpp package.cpp sources.cpp
  IMPORTS cubist::ir
  USES cubist::files cubist::process cubist::runtime nlohmann_json::nlohmann_json)
# It waits for compilers, so optimising it would only slow this build.
set_source_files_properties(builder.cpp cache.cpp package.cpp sources.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_library(cubist_uncaught STATIC uncaught.cpp)
cubist_set_flags(cubist_uncaught)
set_target_properties(cubist_uncaught PROPERTIES
                      ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CUBIST_LIBRARY_FOLDER}")
