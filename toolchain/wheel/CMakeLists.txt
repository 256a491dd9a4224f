# The project that scikit-build-core builds. It compiles nothing itself: it has the pinned toolchain
# build Cubist for the invoking Python, and lays that build out as a wheel.
cmake_minimum_required(VERSION 3.20...4.4)
project(cubist_wheel LANGUAGES NONE)

set(CUBIST_FINISHED_BUILD "" CACHE PATH "A build for the same Python to pack, instead of a new one")

cmake_path(SET root NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../..")
set(in_toolchain bash "${root}toolchain/do" exec)

if(CUBIST_FINISHED_BUILD)
  set(build "${CUBIST_FINISHED_BUILD}")
else()
  set(build "${CMAKE_CURRENT_BINARY_DIR}/cubist")

  if(SKBUILD_SOABI MATCHES "^cpython-[0-9]+t")
    message(FATAL_ERROR "Cubist needs a Python with the GIL, and ${Python_EXECUTABLE} is free-threaded")
  endif()
  if(NOT EXISTS "${Python_INCLUDE_DIR}/Python.h")
    message(FATAL_ERROR "${Python_EXECUTABLE} has no Python.h: install its headers, such as python3-dev")
  endif()
  # Debian's pyconfig.h only includes the real one, from a folder that the toolchain does not search.
  cmake_path(GET Python_INCLUDE_DIR FILENAME python)
  file(GLOB real_config "${Python_INCLUDE_DIR}/../x86_64-linux-gnu/${python}/pyconfig.h")
  file(COPY "${Python_INCLUDE_DIR}/" DESTINATION "${python}")
  file(COPY ${real_config} DESTINATION "${python}/x86_64-linux-gnu/${python}")

  add_custom_target(cubist ALL
    # pip's PYTHONPATH hides the installed packages, and would hide conda's own from conda.
    COMMAND "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH ${in_toolchain} true
    COMMAND ${in_toolchain} cmake -S "${root}" -B "${build}" -G Ninja -DCMAKE_BUILD_TYPE=Release
            -DCMAKE_INSTALL_LIBDIR=lib -DCUBIST_BUILD_TESTS=OFF
            "-DPython_EXECUTABLE=${Python_EXECUTABLE}"
            "-DPython_INCLUDE_DIR=${CMAKE_CURRENT_BINARY_DIR}/${python}"
    COMMAND ${in_toolchain} cmake --build "${build}" --target cubist_package cubist_python
    USES_TERMINAL VERBATIM)
endif()

configure_file(install.cmake.in install.cmake @ONLY)
install(SCRIPT "${CMAKE_CURRENT_BINARY_DIR}/install.cmake")
