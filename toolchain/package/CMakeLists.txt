# What `cmake --install` and CPack put in the package. No installed file names a path outside it.
include(CMakePackageConfigHelpers)

set(archive_folder "${CMAKE_INSTALL_LIBDIR}/cubist")
set(cmake_folder "${CMAKE_INSTALL_LIBDIR}/cmake/cubist")
set(data_folder "${CMAKE_INSTALL_DATADIR}/cubist")

get_property(libraries GLOBAL PROPERTY CUBIST_LIBRARIES)
cubist_package_library(generator)
cubist_package_library(hana)
install(EXPORT cubist NAMESPACE cubist:: FILE cubistTargets.cmake DESTINATION "${cmake_folder}"
        CXX_MODULES_DIRECTORY modules)

set(archives ${libraries} generator)
list(TRANSFORM archives REPLACE ".+" "libcubist_\\0.a")
string(REGEX MATCH "^[0-9]+" compiler_major "${CMAKE_CXX_COMPILER_VERSION}")

# As toolchain/environment.sh names the toolchain's folder.
set(environment "${PROJECT_SOURCE_DIR}/toolchain/environment")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${environment}.yml")
file(SHA256 "${environment}.yml" checksum)
string(SUBSTRING "${checksum}" 0 12 toolchain_name)

configure_package_config_file(cubistConfig.cmake.in cubistConfig.cmake
  INSTALL_DESTINATION "${cmake_folder}" PATH_VARS archive_folder data_folder CMAKE_INSTALL_BINDIR
  NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(cubistConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/cubistConfig.cmake"
              "${CMAKE_CURRENT_BINARY_DIR}/cubistConfigVersion.cmake"
              ../cmake/CubistKernels.cmake CubistOwnCompiler.cmake
        DESTINATION "${cmake_folder}")

# The script finds its two files at this fixed place beside it.
install(PROGRAMS cubist-env TYPE BIN)
install(FILES "${environment}.sh" "${environment}.yml"
        DESTINATION "${CMAKE_INSTALL_BINDIR}/../share/cubist/toolchain")
install(FILES ../python/cubist_torch.py DESTINATION "${data_folder}/python")
install(FILES "${PROJECT_SOURCE_DIR}/README.md" TYPE DOC)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/docs" TYPE DOC)

# The toolchain's C++ library is newer than most systems', and its folder is not in the package.
target_link_options(cubist PRIVATE "$<$<CONFIG:Release>:-static-libstdc++;-static-libgcc>")
install(TARGETS cubist)
install(CODE "set(program \"${CMAKE_INSTALL_BINDIR}/cubist\")" CODE [[
  cmake_path(ABSOLUTE_PATH program BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
  file(RPATH_REMOVE FILE "$ENV{DESTDIR}${program}")]])

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "cubist-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
