# Makes the imported targets, such as cubist::cubist, give the package's compiled interfaces. If a
# project's options rule that out, they get their interfaces' sources, for CMake to compile.

# Sets `result` to the options with which `compiler` loads the package's compiled interfaces and runs
# the staging check. It is empty unless that compiler is the very one that built the package.
function(_cubist_compiled_options result compiler libraries data)
  set(${result} "" PARENT_SCOPE)
  if(NOT EXISTS "${libraries}/interfaces/compiler.json")
    return()
  endif()
  file(READ "${libraries}/interfaces/compiler.json" built)
  string(JSON wanted GET "${built}" version)
  execute_process(COMMAND "${compiler}" --version OUTPUT_VARIABLE version ERROR_QUIET)
  string(REGEX MATCH "^[^\n]*" version "${version}")
  if(NOT version STREQUAL wanted)
    return()
  endif()

  # The interfaces name headers by their paths in the toolchain that built them.
  string(JSON original GET "${built}" toolchain)
  execute_process(COMMAND "${compiler}" -print-resource-dir OUTPUT_VARIABLE resources
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(SET toolchain NORMALIZE "${resources}/../../../")
  foreach(path original toolchain)
    string(REGEX REPLACE "[\\\"]" "\\\\\\0" ${path} "${${path}}")
  endforeach()
  set(overlay "${CMAKE_BINARY_DIR}/cubist.toolchain.json")
  file(CONFIGURE OUTPUT "${overlay}" @ONLY CONTENT [[
{"version": 0, "roots": [{"type": "directory-remap", "name": "@original@", "external-contents": "@toolchain@"}]}
]])

  # No build tracks these interfaces, so a macro that follows the package makes it compile again.
  file(SHA256 "${libraries}/interfaces/cubist.pcm" stamp)
  file(GLOB files "${libraries}/*.a")
  foreach(file IN LISTS files)
    file(TIMESTAMP "${file}" written UTC)
    file(SIZE "${file}" size)
    string(APPEND stamp " ${written} ${size}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  string(MD5 stamp "${stamp}")

  set(${result} "-fplugin=${libraries}/libcubist_clang_plugin.so"
      "-fprebuilt-module-path=${libraries}/interfaces" "-ivfsoverlay${data}/sources.json"
      "-ivfsoverlay${overlay}" -DCUBIST_PACKAGE=${stamp} PARENT_SCOPE)
endfunction()

# Sets `result` to the first setting, in the folder or below it, that changes the standard library's
# declarations from those in the compiled interfaces.
function(_cubist_find_conflict result folder)
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  get_directory_property(settings DIRECTORY "${folder}" DEFINITION CMAKE_CXX_FLAGS)
  get_directory_property(more DIRECTORY "${folder}" DEFINITION CMAKE_CXX_FLAGS_${type})
  get_directory_property(definitions DIRECTORY "${folder}" COMPILE_DEFINITIONS)
  list(APPEND settings ${more} ${definitions})
  foreach(kind BUILDSYSTEM_TARGETS IMPORTED_TARGETS)
    get_directory_property(targets DIRECTORY "${folder}" ${kind})
    foreach(target IN LISTS targets)
      if(TARGET ${target})
        foreach(property CXX_STANDARD COMPILE_FEATURES COMPILE_OPTIONS COMPILE_DEFINITIONS
                         INTERFACE_COMPILE_FEATURES INTERFACE_COMPILE_DEFINITIONS)
          get_property(value TARGET ${target} PROPERTY ${property})
          list(APPEND settings "${property}=${value}")
        endforeach()
      endif()
    endforeach()
  endforeach()
  string(REGEX MATCH "(CXX_STANDARD=|cxx_std_|-std=[a-z]+\\+\\+)2[1-9b-z]|_GLIBCXX_[A-Z_]+" conflict "${settings}")

  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    if(NOT conflict)
      _cubist_find_conflict(conflict "${child}")
    endif()
  endforeach()
  set(${result} "${conflict}" PARENT_SCOPE)
endfunction()

# Runs at the end of the folder that found the package, when all targets have their options.
function(_cubist_choose_interfaces)
  get_property(options TARGET cubist::ir PROPERTY CUBIST_COMPILED_OPTIONS)
  if(NOT CUBIST_COMPILED_INTERFACES)
    set(conflict CUBIST_COMPILED_INTERFACES=OFF)
  elseif(options)
    _cubist_find_conflict(conflict "${CMAKE_CURRENT_SOURCE_DIR}")
  else()
    set(conflict "another build of Clang, and so no staging check")
  endif()

  if(conflict)
    message(STATUS "Cubist's interfaces will be compiled for this project, which has ${conflict}")
    list(FILTER options INCLUDE REGEX "^-fplugin=")
    get_target_property(_IMPORT_PREFIX cubist::ir CUBIST_PREFIX)
    get_target_property(calls cubist::ir CUBIST_ADD_SOURCES)
    cmake_language(EVAL CODE "${calls}")
  else()
    # Clang would refuse them for options that leave their meaning alone, such as gnu++20 or -pthread.
    list(APPEND options "SHELL:-Xclang -fno-validate-pch")
  endif()
  # Every other library imports this one.
  list(TRANSFORM options REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:\\0>")
  set_property(TARGET cubist::ir APPEND PROPERTY INTERFACE_COMPILE_OPTIONS ${options})
endfunction()

function(_cubist_import_targets prefix options)
  # CMake compiles every interface that an imported target lists, and a list cannot be taken back.
  # So the calls that make those lists are held back until the choice is made.
  file(READ "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cubistTargets.cmake" script)
  set(call "target_sources\\([^)]*\\)\n")
  string(REGEX MATCHALL "${call}" calls "${script}")
  list(JOIN calls "" calls)
  string(REGEX REPLACE "${call}" "" script "${script}")
  cmake_language(EVAL CODE "${script}")

  option(CUBIST_COMPILED_INTERFACES "Use the interfaces that come compiled with Cubist" ON)
  option(CUBIST_STATIC_LIBSTDCXX "Link the toolchain's C++ library into what uses Cubist" ON)
  set_property(TARGET cubist::hana PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${CUBIST_HANA_INCLUDE_DIR}")
  if(CUBIST_STATIC_LIBSTDCXX)
    # The toolchain's is newer than most systems'. A shared library keeps its copy to itself.
    target_link_options(cubist::ir INTERFACE -static-libstdc++ LINKER:--exclude-libs=libstdc++.a)
  endif()
  set_target_properties(cubist::ir PROPERTIES CUBIST_PREFIX "${prefix}" CUBIST_ADD_SOURCES "${calls}"
                                              CUBIST_COMPILED_OPTIONS "${options}")
  cmake_language(DEFER CALL _cubist_choose_interfaces)
endfunction()
