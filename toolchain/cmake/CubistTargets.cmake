# How Cubist's own libraries, programs and tests are declared.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# The build folder is laid out as the package is, so that the `cubist` command works in both.
set(CUBIST_LIBRARY_FOLDER lib/cubist)
set(CUBIST_DATA_FOLDER share/cubist)

function(cubist_set_flags target)
  # Without contraction the host computes what the written semantics says, on any processor.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion
                                           -Wno-missing-field-initializers -ffp-contract=off)
  # GCC's versions of these also flag scoped enumerators, masked bit-fields and returned spans.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE -Wno-shadow -Wno-conversion
                                             $<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
  endif()
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${CUBIST_WARNINGS_AS_ERRORS})
  if(TARGET cubist_staging_check)
    get_target_property(option cubist_staging_check OPTION)
    target_compile_options(${target} PRIVATE "$<BUILD_INTERFACE:${option}>")
    add_dependencies(${target} cubist_staging_check)
  endif()
endfunction()

# cubist_add_module(name INTERFACES ... [SOURCES ...] [IMPORTS ...] [USES ...])
# A library of named modules. It and its users can import IMPORTS, and what those import in turn.
# USES are the libraries that only its implementation units need.
function(cubist_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INTERFACES;SOURCES;IMPORTS;USES")
  add_library(cubist_${name} STATIC ${arg_SOURCES})
  add_library(cubist::${name} ALIAS cubist_${name})
  foreach(file IN LISTS arg_INTERFACES)
    # No interface imports an internal partition, so the package and its users need none.
    file(STRINGS "${file}" is_internal REGEX "^module [a-z_0-9.]+:")
    if(is_internal)
      target_sources(cubist_${name} PRIVATE FILE_SET internal TYPE CXX_MODULES FILES "${file}")
    else()
      target_sources(cubist_${name} PUBLIC FILE_SET CXX_MODULES FILES "${file}")
      set_property(TARGET cubist_${name} APPEND PROPERTY CUBIST_INTERFACES "${file}")
    endif()
  endforeach()
  target_compile_features(cubist_${name} PUBLIC cxx_std_20)
  target_link_libraries(cubist_${name} PUBLIC ${arg_IMPORTS})
  foreach(library IN LISTS arg_USES)
    if(NOT library MATCHES "^cubist::")
      set(library $<BUILD_LOCAL_INTERFACE:${library}>)
    endif()
    target_link_libraries(cubist_${name} PRIVATE ${library})
  endforeach()
  cubist_set_flags(cubist_${name})
  if(CUBIST_PACKAGES_LIBRARIES)
    cubist_package_library(${name})
    set_property(GLOBAL APPEND PROPERTY CUBIST_LIBRARIES ${name})
  endif()
endfunction()

# For a library of modules, call it in the library's own folder: from any other, CMake would write
# the interfaces' source paths into the package.
function(cubist_package_library name)
  set_target_properties(cubist_${name} PROPERTIES EXPORT_NAME ${name}
                        ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${CUBIST_LIBRARY_FOLDER}")
  install(TARGETS cubist_${name} EXPORT cubist
          ARCHIVE DESTINATION "${CUBIST_LIBRARY_FOLDER}"
          FILE_SET CXX_MODULES DESTINATION "${CUBIST_DATA_FOLDER}/modules/${name}")
endfunction()

# cubist_link_shared(target library...)
# The target imports these libraries' modules, and takes their code and the C++ library's from
# libcubist.so. That comes first, so the linker takes nothing from their archives.
function(cubist_link_shared target)
  target_link_libraries(${target} PRIVATE cubist_shared ${ARGN})
  target_link_options(${target} PRIVATE -nostdlib++ LINKER:-Bsymbolic,--no-gnu-unique)
endfunction()

# cubist_install_binary(target folder [option of install()...])
# Installs a program or a shared library whose search path is its INSTALL_RPATH alone. The toolchain's
# Clang adds its own folder, which CMake leaves in, even with INSTALL_REMOVE_ENVIRONMENT_RPATH.
function(cubist_install_binary target folder)
  install(TARGETS ${target} DESTINATION "${folder}" ${ARGN})
  set(file "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${folder}/$<TARGET_FILE_NAME:${target}>")
  get_target_property(rpath ${target} INSTALL_RPATH)
  if(rpath)
    install(CODE "file(RPATH_SET FILE \"${file}\" NEW_RPATH [[${rpath}]])" ${ARGN})
  else()
    install(CODE "file(RPATH_REMOVE FILE \"${file}\")" ${ARGN})
  endif()
endfunction()

# cubist_add_program(name SOURCES ... IMPORTS ...)
function(cubist_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;IMPORTS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_IMPORTS})
  # Where toolchain/bundle puts the C++ libraries.
  set_property(TARGET ${name} APPEND PROPERTY BUILD_RPATH "$ORIGIN/../lib")
  cubist_set_flags(${name})
endfunction()

# cubist_add_test(name SOURCES ... IMPORTS ... [LABEL label])
# A Catch2 program, build/bin/test-<name>. Each of its cases is a CTest test.
function(cubist_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;IMPORTS")
  if(NOT arg_LABEL)
    set(arg_LABEL ${name})
  endif()
  cubist_add_program(test-${name} SOURCES ${arg_SOURCES}
                     IMPORTS ${arg_IMPORTS} Catch2::Catch2WithMain)
  # Tests spend their time in the libraries, and optimising them would triple their build.
  # Set on the target, the option would make CMake build every imported interface a second time.
  set_source_files_properties(${arg_SOURCES} PROPERTIES COMPILE_OPTIONS -O0)
  catch_discover_tests(test-${name} TEST_PREFIX "${name}: " DISCOVERY_MODE PRE_TEST
                       WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
                       PROPERTIES LABELS ${arg_LABEL} TIMEOUT 600)
endfunction()

# Sets `result` to the NAME of each function test_NAME of a shell script.
function(cubist_tests_in result script)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
  file(STRINGS "${script}" functions REGEX "^test_[a-z_0-9]+\\(\\)")
  list(TRANSFORM functions REPLACE "^test_([a-z_0-9]+).*" "\\1")
  set(${result} "${functions}" PARENT_SCOPE)
endfunction()
