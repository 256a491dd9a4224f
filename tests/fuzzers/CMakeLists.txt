# `toolchain/do check fuzz` runs libFuzzer on each reader of files, in the sanitizers' build.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  return()
endif()

set(CUBIST_FUZZ_SECONDS 45 CACHE STRING "How long each fuzzer runs")
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=address)
  add_custom_target(fuzz)
endif()

# cubist_add_fuzzer(name library SEEDS file... READER source...)
# The reader's sources are compiled again, instrumented, and take the place of the library's own.
function(cubist_add_fuzzer name library)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SEEDS;READER")

  # Part of every build, so that it keeps up with the library.
  add_library(fuzz_${name} OBJECT ${name}.cpp)
  target_link_libraries(fuzz_${name} PUBLIC ${library})
  cubist_set_flags(fuzz_${name})
  if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize=address)
    return()
  endif()

  list(TRANSFORM arg_READER PREPEND "${PROJECT_SOURCE_DIR}/")
  set_source_files_properties(${arg_READER} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer)
  cubist_add_program(fuzz-${name} SOURCES ${arg_READER}
                     IMPORTS fuzz_${name} cubist::files nlohmann_json::nlohmann_json)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz-${name} PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF
                        RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

  # No input has over 4 KB, so one that makes the reader ask for 32 MB is a failure too.
  add_custom_target(run-fuzz-${name}
    COMMAND "${CMAKE_COMMAND}" -E make_directory ${name}
    COMMAND "${CMAKE_COMMAND}" -E copy ${arg_SEEDS} ${name}
    COMMAND fuzz-${name} ${name} -seed=1 -max_total_time=${CUBIST_FUZZ_SECONDS} -max_len=4096
            -malloc_limit_mb=32 -timeout=10 "-dict=${CMAKE_CURRENT_SOURCE_DIR}/words.dict"
            -verbosity=0 -print_final_stats=1
    VERBATIM)
  add_dependencies(fuzz run-fuzz-${name})
endfunction()

cubist_add_fuzzer(safetensors cubist::safetensors
  SEEDS "${PROJECT_SOURCE_DIR}/tests/toolchain/fixtures/assorted.safetensors"
        "${PROJECT_SOURCE_DIR}/tests/toolchain/fixtures/matmul.safetensors"
        "${PROJECT_SOURCE_DIR}/tests/toolchain/fixtures/npy/f16.npy"
        "${PROJECT_SOURCE_DIR}/tests/toolchain/fixtures/npy/f32.npy"
  READER modules/runtime/safetensors/header.cpp modules/runtime/safetensors/kinds.cpp
         modules/runtime/safetensors/npy.cpp modules/runtime/safetensors/safetensors.cpp
         modules/runtime/tensor.cpp)
cubist_add_fuzzer(index cubist::safetensors
  SEEDS "${CMAKE_CURRENT_SOURCE_DIR}/index.json"
  READER modules/files/text.cpp modules/runtime/safetensors/shards.cpp)
cubist_add_fuzzer(table cubist::dispatch
  SEEDS "${CMAKE_CURRENT_SOURCE_DIR}/table.json"
  READER modules/dispatch/json.cpp modules/dispatch/table.cpp)
