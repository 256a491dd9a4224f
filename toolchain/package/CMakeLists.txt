# What `cmake --install` and CPack put in the package, which can be moved. The target cubist_package
# builds all of it, and the build folder holds the same files for the `cubist` command's sake.
include(CMakePackageConfigHelpers)
include(CubistInterfaces.cmake)

set(library_folder "${CUBIST_LIBRARY_FOLDER}")
set(data_folder "${CUBIST_DATA_FOLDER}")
set(cmake_folder "${CMAKE_INSTALL_LIBDIR}/cmake/cubist")

get_property(libraries GLOBAL PROPERTY CUBIST_LIBRARIES)
cubist_package_library(generator)
cubist_package_library(hana)
install(EXPORT cubist NAMESPACE cubist:: FILE cubistTargets.cmake DESTINATION "${cmake_folder}"
        CXX_MODULES_DIRECTORY modules)
install(TARGETS cubist_uncaught DESTINATION "${library_folder}")
if(TARGET cubist_clang_plugin)
  cubist_install_binary(cubist_clang_plugin "${library_folder}")
  if(NOT CMAKE_CONFIGURATION_TYPES)
    cubist_ship_interfaces(${libraries})
  endif()
endif()

# Every library and libstdc++ in one. A process whose own C++ library is older can load it, and the
# Python extension shares one runtime with the files that it loads.
list(REMOVE_ITEM libraries checker)
list(TRANSFORM libraries PREPEND cubist_ OUTPUT_VARIABLE targets)
list(TRANSFORM targets REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE archives)
set(interfaces "")
foreach(target IN LISTS targets)
  list(APPEND interfaces "$<TARGET_PROPERTY:${target},CXX_MODULE_SET>")
endforeach()
set(version_script "${CMAKE_CURRENT_BINARY_DIR}/shared.map")
add_custom_command(OUTPUT "${version_script}" DEPENDS version_script.cmake ${interfaces}
  COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/version_script.cmake" "${version_script}" ${interfaces}
  COMMENT "Naming the version of libcubist.so" COMMAND_EXPAND_LISTS VERBATIM)
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
add_library(cubist_shared SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c" "${version_script}")
add_dependencies(cubist_shared ${targets})
target_link_options(cubist_shared PRIVATE
  LINKER:--whole-archive ${archives} -l:libstdc++.a LINKER:--no-whole-archive -lm -ldl -pthread
  "LINKER:--version-script=${version_script}" LINKER:-Bsymbolic,--no-gnu-unique)
set_target_properties(cubist_shared PROPERTIES OUTPUT_NAME cubist LINK_DEPENDS "${archives};${version_script}"
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${library_folder}")
cubist_install_binary(cubist_shared "${library_folder}")

string(REGEX MATCH "^[0-9]+" compiler_major "${CMAKE_CXX_COMPILER_VERSION}")

# As toolchain/environment.sh names the toolchain's folder.
set(environment "${PROJECT_SOURCE_DIR}/toolchain/environment")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${environment}.yml")
file(SHA256 "${environment}.yml" checksum)
string(SUBSTRING "${checksum}" 0 12 toolchain_name)

configure_package_config_file(cubistConfig.cmake.in cubistConfig.cmake
  INSTALL_DESTINATION "${cmake_folder}" PATH_VARS library_folder data_folder NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(cubistConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/cubistConfig.cmake"
              "${CMAKE_CURRENT_BINARY_DIR}/cubistConfigVersion.cmake"
              ../cmake/CubistKernels.cmake CubistModules.cmake CubistOwnCompiler.cmake
        DESTINATION "${cmake_folder}")

configure_file(cubist-env "${PROJECT_BINARY_DIR}/bin/cubist-env" COPYONLY)
foreach(file environment.sh environment.yml)
  configure_file(../${file} "${PROJECT_BINARY_DIR}/${data_folder}/toolchain/${file}" COPYONLY)
endforeach()
install(PROGRAMS cubist-env DESTINATION bin)
install(FILES "${environment}.sh" "${environment}.yml" DESTINATION "${data_folder}/toolchain")
install(FILES ../python/cubist_torch.py DESTINATION "${data_folder}/python")
add_subdirectory("${PROJECT_SOURCE_DIR}/docs" "${PROJECT_BINARY_DIR}/docs")

# The toolchain's C++ library is newer than most systems', and its folder is not in the package.
target_link_options(cubist PRIVATE "$<$<CONFIG:Release>:-static-libstdc++;-static-libgcc>")
cubist_install_binary(cubist bin)

add_dependencies(cubist cubist_shared cubist_uncaught)
add_custom_target(cubist_package)
add_dependencies(cubist_package cubist cubist_generator)
foreach(target cubist_checker cubist_loadable)
  if(TARGET ${target})
    add_dependencies(cubist ${target})
  endif()
endforeach()

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "cubist-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
