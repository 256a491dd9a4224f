# cubist_add_kernels(target SOURCES file... ARCHITECTURES 90a... [IMPORTS library...]
#                    [WARNINGS_AS_ERRORS])
#
# A static C library, with the header <target>.h, of the programs that the sources export from
# `void cubist_exports(cubist::Exports&)`. See docs/shipping.md.
function(cubist_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "WARNINGS_AS_ERRORS" "" "SOURCES;ARCHITECTURES;IMPORTS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "cubist_add_kernels(${target}) does not know: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  foreach(keyword SOURCES ARCHITECTURES)
    if(NOT arg_${keyword})
      message(FATAL_ERROR "cubist_add_kernels(${target}) needs ${keyword}")
    endif()
  endforeach()
  if(NOT CMAKE_C_COMPILER_LOADED)
    message(FATAL_ERROR "cubist_add_kernels(${target}) writes C: add C to the project's LANGUAGES")
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.cubist")
  file(MAKE_DIRECTORY "${folder}/include")

  # With Cubist's own options, the generator reuses the module interfaces that are already built.
  add_executable(${target}_generator EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_link_libraries(${target}_generator PRIVATE cubist_generator ${arg_IMPORTS})
  cubist_set_flags(${target}_generator)
  set_target_properties(${target}_generator PROPERTIES
    CXX_STANDARD 20 CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES ON RUNTIME_OUTPUT_DIRECTORY "${folder}")
  # It runs once, so optimising it would cost more than it saves.
  set_property(SOURCE ${arg_SOURCES} APPEND PROPERTY COMPILE_OPTIONS
               "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,${target}_generator>:-O0>")

  set(on_warning warn)
  if(arg_WARNINGS_AS_ERRORS)
    set(on_warning fail)
  endif()
  set(outputs "${folder}/include/${target}.h" "${folder}/include/${target}.c")
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND ${target}_generator ${target} "${folder}/include" ${on_warning} ${arg_ARCHITECTURES}
    DEPENDS ${target}_generator
    COMMENT "Expanding and compiling the kernels of ${target}"
    VERBATIM)

  find_package(Threads REQUIRED)
  add_library(${target} STATIC ${outputs})
  target_include_directories(${target} SYSTEM INTERFACE "${folder}/include")
  target_compile_features(${target} PRIVATE c_std_99)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()
