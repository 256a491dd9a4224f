# Builds the generator of cubist_add_kernels with custom commands that run Cubist's own Clang, for
# a project whose compiler or CMake cannot import Cubist's modules. With the pinned Clang they use the
# package's compiled interfaces. Any other Clang compiles its own, once for the project.

# Sets `result` to the command that compiles C++ which imports Cubist.
function(_cubist_compiler result)
  get_property(options GLOBAL PROPERTY CUBIST_COMPILED_OPTIONS)
  if(NOT options)
    set(options "-fprebuilt-module-path=${CMAKE_BINARY_DIR}/cubist.interfaces")
  endif()
  set(${result} "${CUBIST_CLANG}" -std=c++20 -O0 -ffp-contract=off
      "-idirafter${CUBIST_HANA_INCLUDE_DIR}" ${options} PARENT_SCOPE)
endfunction()

# Clang looks for the partition `a:b` in `a-b.pcm`.
function(_cubist_interface_file result unit)
  string(REPLACE ":" "-" name "${unit}")
  set(${result} "${CMAKE_BINARY_DIR}/cubist.interfaces/${name}.pcm" PARENT_SCOPE)
endfunction()

# Reads the package's interface units into global properties: CUBIST_SOURCE_<unit>,
# CUBIST_IMPORTS_<unit>, CUBIST_UNITS_<module>, and CUBIST_MODULES_<library>.
function(_cubist_read_interfaces)
  get_property(is_read GLOBAL PROPERTY CUBIST_SOURCE_cubist SET)
  if(is_read)
    return()
  endif()
  get_property(root GLOBAL PROPERTY CUBIST_MODULES_DIR)
  file(GLOB_RECURSE files RELATIVE "${root}" "${root}/*.cppm")
  foreach(file IN LISTS files)
    file(READ "${root}/${file}" text)
    string(REGEX MATCH "(^|\n)export module (([a-z_0-9.]+)[a-z_0-9:]*)" declaration "${text}")
    set(unit "${CMAKE_MATCH_2}")
    set(module "${CMAKE_MATCH_3}")
    string(REGEX MATCHALL "\n(export )?import [a-z_0-9.:]+" imports "${text}")
    list(TRANSFORM imports REPLACE ".* " "")
    list(TRANSFORM imports REPLACE "^:" "${module}:")
    set_property(GLOBAL PROPERTY CUBIST_SOURCE_${unit} "${root}/${file}")
    set_property(GLOBAL PROPERTY CUBIST_IMPORTS_${unit} "${imports}")
    set_property(GLOBAL APPEND PROPERTY CUBIST_UNITS_${module} "${unit}")
    if(unit STREQUAL module)
      string(REGEX MATCH "^[^/]+" library "${file}")
      set_property(GLOBAL APPEND PROPERTY CUBIST_MODULES_cubist::${library} "${module}")
    endif()
  endforeach()
endfunction()

# Adds, once for the whole project, a target that compiles a module's interface and its imports'.
function(_cubist_add_interface module)
  if(TARGET ${module}.interface)
    return()
  endif()
  _cubist_compiler(compiler)
  get_property(units GLOBAL PROPERTY CUBIST_UNITS_${module})
  set(outputs "")
  set(others "")
  foreach(unit IN LISTS units)
    get_property(source GLOBAL PROPERTY CUBIST_SOURCE_${unit})
    get_property(imports GLOBAL PROPERTY CUBIST_IMPORTS_${unit})
    set(inputs "")
    foreach(import IN LISTS imports)
      _cubist_interface_file(input ${import})
      list(APPEND inputs "${input}")
      if(NOT import IN_LIST units)
        _cubist_add_interface(${import})
        list(APPEND others ${import}.interface)
      endif()
    endforeach()
    _cubist_interface_file(output ${unit})
    add_custom_command(
      OUTPUT "${output}"
      COMMAND ${compiler} --precompile "${source}" -o "${output}"
      DEPENDS "${source}" "${CUBIST_CLANG}" ${inputs}
      COMMENT "Compiling the interface of ${unit}"
      VERBATIM)
    list(APPEND outputs "${output}")
  endforeach()
  add_custom_target(${module}.interface DEPENDS ${outputs})
  if(others)
    add_dependencies(${module}.interface ${others})
  endif()
endfunction()

# Adds the target <target>_interfaces, and sets `result` to the files that it makes.
function(_cubist_add_imports result target libraries)
  _cubist_read_interfaces()
  file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/cubist.interfaces")
  add_custom_target(${target}_interfaces)
  set(files "")
  foreach(library IN LISTS libraries)
    get_property(modules GLOBAL PROPERTY CUBIST_MODULES_${library})
    foreach(module IN LISTS modules)
      _cubist_add_interface(${module})
      add_dependencies(${target}_interfaces ${module}.interface)
      _cubist_interface_file(file ${module})
      list(APPEND files "${file}")
    endforeach()
  endforeach()
  set(${result} "${files}" PARENT_SCOPE)
endfunction()

# Puts the sources in the compile database, for clangd, by a target that is never built. The database
# names the project's own compiler, so options say where Clang's standard library is.
function(_cubist_add_editor_target target sources)
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS OR NOT CMAKE_CXX_COMPILER_LOADED)
    return()
  endif()
  _cubist_compiler(options)
  list(POP_FRONT options)
  execute_process(COMMAND "${CUBIST_CLANG}" -x c++ -E -v /dev/null ERROR_VARIABLE log OUTPUT_QUIET)
  string(REGEX MATCH "<\\.\\.\\.> search starts here:\n (.*)\nEnd of search list" log "${log}")
  string(REPLACE "\n " ";" folders "${CMAKE_MATCH_1}")
  list(TRANSFORM folders PREPEND -isystem)

  add_library(${target}_sources OBJECT EXCLUDE_FROM_ALL ${sources})
  set_target_properties(${target}_sources PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF
                        CXX_SCAN_FOR_MODULES OFF UNITY_BUILD OFF)
  target_compile_options(${target}_sources PRIVATE ${options} -nostdinc ${folders}
                                                   "SHELL:-Xclang -fno-validate-pch")
  target_include_directories(${target}_sources PRIVATE "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  target_compile_definitions(${target}_sources PRIVATE "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")
endfunction()

# Sets `result` to the program's path.
function(_cubist_generator_by_commands result target folder sources imports)
  _cubist_compiler(compiler)
  get_property(archives GLOBAL PROPERTY CUBIST_ARCHIVES)
  foreach(library IN LISTS imports)
    string(REGEX REPLACE "^cubist::(.*)" "/libcubist_\\1.a" archive "${library}")
    string(FIND "${archives}" "${archive}" position)
    if(archive STREQUAL library OR position EQUAL -1)
      message(FATAL_ERROR "cubist_add_kernels(${target}) cannot import ${library}, which is none of "
                          "Cubist's libraries. Modules of your own take Cubist's compiler: see "
                          "docs/how-to/cmake.md")
    endif()
  endforeach()
  get_property(is_compiled GLOBAL PROPERTY CUBIST_COMPILED_OPTIONS)
  set(interfaces "")
  set(linker -fuse-ld=lld)
  if(NOT is_compiled)
    set(linker "")
    _cubist_add_imports(interfaces ${target} "cubist::cubist;${imports}")
  endif()
  _cubist_add_editor_target(${target} "${sources}")

  # The sources see the include folders and definitions that are given to the library.
  set(folders "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  set(macros "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")
  set(objects "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source FILENAME name)
    if(name MATCHES "\\.(h|hh|hpp|hxx|inc)$")
      continue()
    endif()
    list(LENGTH objects number)
    set(object "${folder}/${number}-${name}.o")
    add_custom_command(
      OUTPUT "${object}"
      COMMAND ${compiler} "$<$<BOOL:${folders}>:-I$<JOIN:${folders},;-I>>"
              "$<$<BOOL:${macros}>:-D$<JOIN:${macros},;-D>>"
              -MD -MF "${object}.d" -c "${source}" -o "${object}"
      DEPENDS "${source}" ${interfaces} ${archives}
      DEPFILE "${object}.d"
      COMMENT "Compiling ${name} for ${target}"
      COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects "${object}")
  endforeach()

  set(generator "${folder}/${target}_generator")
  add_custom_command(
    OUTPUT "${generator}"
    COMMAND "${CUBIST_CLANG}" ${linker} ${objects} -Wl,--start-group ${archives} -Wl,--end-group -ldl -pthread
            -o "${generator}"
    DEPENDS ${objects} ${archives}
    COMMENT "Linking the generator of ${target}"
    VERBATIM)
  set(${result} "${generator}" PARENT_SCOPE)
endfunction()
