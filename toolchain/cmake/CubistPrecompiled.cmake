# Compiles libstdc++'s module `std` once, and makes each #include of a standard header import it.
# Otherwise every interface holds its own copy of the headers' declarations, and merging the copies
# takes most of the build. The sources do not depend on it: GCC and FetchContent compile them without.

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

# With CUBIST_TEXTUAL_STD, a file gets the real header: for code that uses libstdc++'s internals, which
# the module does not export, and for clangd, which crashes on an import inside a header.
function(cubist_write_stand_in path text)
  cmake_path(GET path FILENAME header)
  file(CONFIGURE OUTPUT "${path}" CONTENT [[
#ifdef CUBIST_TEXTUAL_STD
#include_next <@header@>
#else
@text@#include <cubist_std.h>
#endif
]] @ONLY)
endfunction()

# Writes a stand-in for each standard header. A module has no macros, so those come from C's headers.
function(cubist_write_standard_headers folder)
  file(CONFIGURE OUTPUT "${folder}/cubist_std.h" CONTENT [[
#pragma once
#include <errno.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <version>
import std;
]])
  foreach(header
      algorithm any array atomic barrier bit bitset charconv chrono codecvt compare complex concepts
      condition_variable cstddef deque exception filesystem format forward_list fstream functional
      future initializer_list iomanip ios iosfwd iostream istream iterator latch limits list map
      memory memory_resource mutex new numbers numeric optional ostream queue random ranges ratio regex
      scoped_allocator semaphore set shared_mutex source_location span sstream stack stdexcept
      stop_token streambuf string string_view system_error thread tuple type_traits typeindex typeinfo
      unordered_map unordered_set utility valarray variant vector)
    cubist_write_stand_in("${folder}/${header}" "")
  endforeach()
  cubist_write_stand_in("${folder}/locale" "#include <ctype.h>\n")

  # C has these as macros, and C++ as functions.
  set(functions_of_math fpclassify isfinite isgreater isgreaterequal isinf isless islessequal
                        islessgreater isnan isnormal isunordered signbit)
  foreach(header ctype errno fenv float inttypes limits locale math signal stdarg stdint stdio stdlib
                 string time wchar wctype)
    set(only_c _GLIBCXX_INCLUDE_NEXT_C_HEADERS)
    set(text "#define ${only_c}\n#include <${header}.h>\n#undef ${only_c}\n")
    foreach(function IN LISTS functions_of_${header})
      string(APPEND text "#undef ${function}\n")
    endforeach()
    cubist_write_stand_in("${folder}/c${header}" "${text}")
  endforeach()
endfunction()

# It is built while configuring, since CMake would otherwise build a copy for each set of options.
function(cubist_precompile_headers)
  find_file(source bits/std.cc PATHS ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES} NO_DEFAULT_PATH NO_CACHE)
  if(NOT source)
    message(STATUS "The standard library is not libstdc++ 15, so its headers are not precompiled")
    return()
  endif()

  set(folder "${PROJECT_BINARY_DIR}/precompiled")
  cubist_write_standard_headers("${folder}/include")

  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  separate_arguments(flags NATIVE_COMMAND "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}}")
  list(APPEND flags -std=c++20 -ffp-contract=off -fPIC)
  # Clang 22 takes this alias of libstdc++'s for a redefinition in an #include that follows an import.
  list(APPEND flags -D__promoted_t=__cubist_promoted_t)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" ${flags} -Wno-reserved-module-identifier -x c++-module
                          -c "${source}" -fmodule-output=new.pcm -o new.o -MD -MF new.d
                  WORKING_DIRECTORY "${folder}" RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The standard headers could not be precompiled (see above). Set "
                        "CUBIST_PRECOMPILE_HEADERS=OFF, for CMake or in toolchain/do's environment.")
  endif()

  cubist_read_depfile(inputs "${folder}/new.d")
  list(APPEND inputs "${CMAKE_CXX_COMPILER}")

  # Other inputs give another path, which changes every command and so rebuilds all that loaded the
  # module. Its own bytes would not do: they differ between compilations of the same inputs.
  set(identity "${flags}")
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
  file(REMOVE "${folder}/new.pcm" "${folder}/new.o" "${folder}/new.d")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${module}" ${inputs})
  set(CUBIST_STD_INTERFACE "${module}" PARENT_SCOPE)

  # Unlike a target's options, these flags stay out of the package.
  set(CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS} \"-fmodule-file=std=${module}\" \
\"-isystem${folder}/include\"" PARENT_SCOPE)
endfunction()

if(CUBIST_PRECOMPILE_HEADERS)
  cubist_precompile_headers()
endif()
