# Compiles the standard library's headers once, as a Clang header module that each #include of them
# then loads. Otherwise every interface holds its own copy of their declarations, and merging the
# copies takes most of the build. The sources do not depend on it: GCC, FetchContent and the users
# of the package compile them without.

# CMake adds these to its own commands, and the one below would lack them.
string(CONCAT compiler_arguments "${CMAKE_CXX_COMPILER_ARG1}" "${CMAKE_CXX_COMPILER_TARGET}"
       "${CMAKE_CXX_COMPILER_EXTERNAL_TOOLCHAIN}" "${CMAKE_SYSROOT}" "${CMAKE_SYSROOT_COMPILE}")
set(is_tested_setup OFF)
if(PROJECT_IS_TOP_LEVEL AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"
   AND CMAKE_CXX_COMPILER_VERSION MATCHES "^22\\." AND compiler_arguments STREQUAL ""
   AND NOT CMAKE_CONFIGURATION_TYPES)
  set(is_tested_setup ON)
endif()
option(CUBIST_PRECOMPILE_HEADERS "Compile libstdc++'s headers once, with Clang" ${is_tested_setup})

# For code whose options differ too much to load the module.
set(CUBIST_PLAIN_CXX_FLAGS "${CMAKE_CXX_FLAGS}")

function(cubist_read_depfile result path)
  file(READ "${path}" rule)
  string(REPLACE "\\\n" " " rule "${rule}")
  separate_arguments(words UNIX_COMMAND "${rule}")
  list(FILTER words INCLUDE REGEX "^/")
  set(${result} "${words}" PARENT_SCOPE)
endfunction()

# It is built while configuring, because even the scan for imports loads it.
function(cubist_precompile_headers)
  set(headers
    algorithm array atomic bit charconv chrono cmath compare concepts cstddef cstdint cstdio cstdlib
    cstring deque exception filesystem fstream functional future initializer_list iterator limits
    list map memory mutex new numbers numeric optional random set source_location span sstream
    stdexcept string string_view system_error thread tuple type_traits unordered_map unordered_set
    utility variant vector)
  find_path(libstdcxx bits/stl_vector.h PATHS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES}
            NO_DEFAULT_PATH NO_CACHE)
  if(NOT libstdcxx)
    message(STATUS "The standard library is not libstdc++, so its headers are not precompiled")
    return()
  endif()
  cmake_path(SET libstdcxx NORMALIZE "${libstdcxx}/")

  set(map "module cubist_std [system] {\n")
  foreach(header IN LISTS headers)
    string(APPEND map "  header \"${libstdcxx}${header}\"\n")
  endforeach()
  string(APPEND map "  export *\n}\n")

  set(folder "${PROJECT_BINARY_DIR}/precompiled")
  file(CONFIGURE OUTPUT "${folder}/std.modulemap" CONTENT "${map}")

  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  separate_arguments(flags NATIVE_COMMAND "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}}")
  list(APPEND flags -std=c++20 -ffp-contract=off)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" ${flags} -x c++ -c -Xclang -emit-module
                          -fmodule-name=cubist_std "${folder}/std.modulemap" -o new.pcm -MD -MF new.d
                  WORKING_DIRECTORY "${folder}" RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The standard headers could not be precompiled (see above). Set "
                        "CUBIST_PRECOMPILE_HEADERS=OFF, for CMake or in toolchain/do's environment.")
  endif()

  cubist_read_depfile(inputs "${folder}/new.d")
  list(APPEND inputs "${CMAKE_CXX_COMPILER}")

  # Other inputs give another path, which changes every command and so rebuilds all that loaded the
  # module. Its own bytes would not do: they differ between compilations of the same inputs.
  set(identity "${flags} ${map}")
  foreach(input IN LISTS inputs)
    file(SIZE "${input}" size)
    file(TIMESTAMP "${input}" written UTC)
    string(APPEND identity " ${input} ${size} ${written}")
  endforeach()
  string(SHA256 identity "${identity}")
  string(SUBSTRING "${identity}" 0 12 identity)
  set(module "${folder}/${identity}.pcm")
  if(NOT EXISTS "${module}")
    file(RENAME "${folder}/new.pcm" "${module}")
  endif()
  file(REMOVE "${folder}/new.pcm" "${folder}/new.d")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${module}" ${inputs})

  # Unlike a target's options, these flags stay out of the package. A file that includes no header
  # must still see the module, to use the standard types in what it imports.
  set(CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS} \"-fmodule-map-file=${folder}/std.modulemap\" \
\"-fmodule-file=${module}\" -include cstddef" PARENT_SCOPE)
endfunction()

if(CUBIST_PRECOMPILE_HEADERS)
  cubist_precompile_headers()
endif()
