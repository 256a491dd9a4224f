# The Python package. The target cubist_python makes this folder of the build importable, and the
# component `python` installs the same files into a site-packages.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --include_dir
                OUTPUT_VARIABLE nanobind_headers OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET nanobind_headers PARENT_PATH nanobind)

# nanobind_add_module sets options on the target, for which CMake would build every imported
# interface again. So this follows nanobind's recipe for other build systems, in nb_combined.cpp.
set(sources native/arrays.cpp native/entry.cpp native/gpu_array.cpp native/loaded.cpp
            native/module.cpp native/operations.cpp)
set(interface native/python.cppm)
set(combined "${nanobind}/src/nb_combined.cpp")
add_library(cubist_python MODULE ${sources} "${combined}")
target_sources(cubist_python PRIVATE FILE_SET CXX_MODULES FILES ${interface})
target_include_directories(cubist_python SYSTEM PRIVATE ${Python_INCLUDE_DIRS} "${nanobind_headers}"
                           "${nanobind}/ext/robin_map/include")
cubist_link_shared(cubist_python cubist::kernels cubist::dlpack cubist::loadable dlpack::dlpack)
cubist_set_flags(cubist_python)
set_source_files_properties("${combined}" PROPERTIES CXX_SCAN_FOR_MODULES OFF SKIP_LINTING ON
                            COMPILE_DEFINITIONS "CUBIST_TEXTUAL_STD;NB_COMPACT_ASSERTIONS"
                            COMPILE_OPTIONS "-O1;-w;-fno-strict-aliasing;-fvisibility=hidden")
# Python.h would have the C library rename functions that the compiled interfaces already declare.
set_source_files_properties(${sources} ${interface} PROPERTIES COMPILE_OPTIONS "-include;features.h")
set_property(SOURCE native/module.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             "CUBIST_VERSION=\"${PROJECT_VERSION}\"")

set(abi "${Python_SOABI}")
if(Python_VERSION VERSION_GREATER_EQUAL 3.12)
  set(abi abi3)
  set_property(SOURCE ${sources} ${interface} "${combined}" APPEND PROPERTY COMPILE_DEFINITIONS
               Py_LIMITED_API=0x030C0000)
endif()

set(package "${CMAKE_CURRENT_BINARY_DIR}/cubist")
target_link_options(cubist_python PRIVATE
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map")
set_target_properties(cubist_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX ".${abi}.so" LIBRARY_OUTPUT_DIRECTORY "${package}"
  INSTALL_RPATH "$ORIGIN/_package/${CUBIST_LIBRARY_FOLDER}")

file(GLOB package_files CONFIGURE_DEPENDS cubist/*.py cubist/*.pyi cubist/py.typed)
set(top_files "${CMAKE_CURRENT_SOURCE_DIR}/_cubist_launcher.py"
              "${PROJECT_SOURCE_DIR}/toolchain/python/cubist_torch.py")
function(cubist_link_files folder)
  file(MAKE_DIRECTORY "${folder}")
  foreach(file IN LISTS ARGN)
    cmake_path(GET file FILENAME name)
    file(CREATE_LINK "${file}" "${folder}/${name}" SYMBOLIC)
  endforeach()
endfunction()
cubist_link_files("${package}" ${package_files})
cubist_link_files("${CMAKE_CURRENT_BINARY_DIR}" ${top_files})
file(CREATE_LINK ../.. "${package}/_package" SYMBOLIC)

cubist_install_binary(cubist_python cubist COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${package_files} DESTINATION cubist COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${top_files} DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
