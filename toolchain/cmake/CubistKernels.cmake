# cubist_add_kernels(target [STATIC | SHARED] SOURCES file... ARCHITECTURES 90a...
#                    [SHAPES 64,4096 dynamic,4096...] [IMPORTS library...]
#                    [TABLES file...] [LINE_INFO] [WARNINGS_AS_ERRORS])
#
# A C library, with the header <target>.h, of the programs that the sources export from
# `cubist_exports`. See docs/how-to/shipping.md. An installed copy of this file must work with CMake 3.25.
function(cubist_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "STATIC;SHARED;LINE_INFO;WARNINGS_AS_ERRORS" ""
                        "SOURCES;ARCHITECTURES;SHAPES;IMPORTS;TABLES")
  set(call "cubist_add_kernels(${target})")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "${call} does not know: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  foreach(keyword SOURCES ARCHITECTURES)
    if(NOT arg_${keyword})
      message(FATAL_ERROR "${call} needs ${keyword}")
    endif()
  endforeach()
  if(arg_STATIC AND arg_SHARED)
    message(FATAL_ERROR "${call} is either STATIC or SHARED")
  endif()
  if(NOT CMAKE_C_COMPILER_LOADED)
    message(FATAL_ERROR "${call} writes C: add C to the project's LANGUAGES")
  endif()

  set(options ${arg_ARCHITECTURES})
  list(TRANSFORM options PREPEND --architecture=)
  foreach(shape IN LISTS arg_SHAPES)
    list(APPEND options "--shape=${shape}")
  endforeach()
  if(arg_LINE_INFO)
    list(APPEND options --line-info)
  endif()
  if(arg_WARNINGS_AS_ERRORS)
    list(APPEND options --warnings-as-errors)
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.cubist")
  file(MAKE_DIRECTORY "${folder}/include")
  if(TARGET cubist::generator)
    _cubist_generator_as_target(generator ${target} "${folder}" "${arg_SOURCES}" "${arg_IMPORTS}")
  else()
    _cubist_generator_by_commands(generator ${target} "${folder}" "${arg_SOURCES}" "${arg_IMPORTS}")
  endif()

  get_property(environment GLOBAL PROPERTY CUBIST_DEVICE_TOOLS)
  set(tables "")
  foreach(table IN LISTS arg_TABLES)
    cmake_path(ABSOLUTE_PATH table NORMALIZE)
    list(APPEND tables "${table}")
    list(APPEND options "--table=${table}")
  endforeach()
  if(tables)
    # Nothing that the build cannot track, such as this user's own tuning, may override them.
    list(APPEND environment CUBIST_TABLES= "CUBIST_CACHE_DIR=${folder}/cache")
  endif()

  # The generator leaves alone a file that would not change, so the stamp records that it ran.
  set(outputs "${folder}/include/${target}.h" "${folder}/include/${target}.c")
  add_custom_command(
    OUTPUT "${folder}/stamp"
    BYPRODUCTS ${outputs}
    COMMAND "${CMAKE_COMMAND}" -E env ${environment}
            "${generator}" ${target} "${folder}/include" ${options}
    COMMAND "${CMAKE_COMMAND}" -E touch "${folder}/stamp"
    DEPENDS "${generator}" ${tables}
    COMMENT "Expanding and compiling the kernels of ${target}"
    VERBATIM)

  set(kind STATIC)
  if(arg_SHARED)
    set(kind SHARED)
  endif()
  find_package(Threads REQUIRED)
  add_library(${target} ${kind} "${folder}/stamp" ${outputs})
  target_include_directories(${target} SYSTEM INTERFACE "$<BUILD_INTERFACE:${folder}/include>")
  target_compile_features(${target} PRIVATE c_std_99)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  # All but the header's functions are static, so there is nothing to hide.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF
                        C_VISIBILITY_PRESET default PUBLIC_HEADER "${folder}/include/${target}.h")
  if(TARGET ${target}_interfaces)
    add_dependencies(${target} ${target}_interfaces)
  endif()
endfunction()

# For a project that can import Cubist's modules itself. Sets `result` to the program's path. The
# sources see the include folders and definitions that are given to the library.
function(_cubist_generator_as_target result target folder sources imports)
  add_executable(${target}_generator EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(${target}_generator PRIVATE cubist::generator ${imports})
  if(COMMAND cubist_set_flags)
    # With Cubist's own options, it reuses the module interfaces that are already built.
    cubist_set_flags(${target}_generator)
    set_target_properties(${target}_generator PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF)
  endif()
  set_target_properties(${target}_generator PROPERTIES
    CXX_SCAN_FOR_MODULES ON RUNTIME_OUTPUT_DIRECTORY "${folder}")
  target_include_directories(${target}_generator PRIVATE "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  target_compile_definitions(${target}_generator PRIVATE "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")
  # It runs once, so optimising it would cost more than it saves.
  set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS
               "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,${target}_generator>:-O0>")
  set(${result} "$<TARGET_FILE:${target}_generator>" PARENT_SCOPE)
endfunction()
