# Puts the build's compiled module interfaces in the package, so that no user compiles them again.
#
# Clang reads an interface's sources and headers by the paths at which it was compiled. The package
# has a file system overlay that leads those paths to its own copies, and its users add one for the
# toolchain. compiler.json says which compiler and toolchain those were.

function(cubist_json_string result text)
  string(REGEX REPLACE "[\\\"]" "\\\\\\0" text "${text}")
  set(${result} "\"${text}\"" PARENT_SCOPE)
endfunction()

# Appends an entry of an overlay to `list`. `copy` is relative to the overlay's own folder.
function(cubist_remap list type original copy)
  cubist_json_string(original "${original}")
  list(APPEND ${list} "{\"type\": \"${type}\", \"name\": ${original}, \"external-contents\": \"${copy}\"}")
  set(${list} "${${list}}" PARENT_SCOPE)
endfunction()

function(cubist_write_overlay path)
  list(JOIN ARGN ",\n" roots)
  file(CONFIGURE OUTPUT "${path}" @ONLY
       CONTENT "{\"version\": 0, \"overlay-relative\": true, \"roots\": [\n@roots@]}\n")
endfunction()

# The build folder gets a link, and the package the file.
function(cubist_ship_interface unit compiled)
  set(folder "${CUBIST_LIBRARY_FOLDER}/interfaces")
  file(CREATE_LINK "${compiled}" "${PROJECT_BINARY_DIR}/${folder}/${unit}.pcm" SYMBOLIC)
  install(FILES "${compiled}" DESTINATION "${folder}" RENAME "${unit}.pcm")
endfunction()

function(cubist_ship_interfaces)
  set(folder "${CUBIST_LIBRARY_FOLDER}/interfaces")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  set(remaps "")
  foreach(library IN LISTS ARGN)
    get_target_property(sources cubist_${library} SOURCE_DIR)
    get_target_property(binaries cubist_${library} BINARY_DIR)
    get_property(files TARGET cubist_${library} PROPERTY CUBIST_INTERFACES)
    foreach(file IN LISTS files)
      file(STRINGS "${sources}/${file}" declaration REGEX "^export module ")
      string(REGEX MATCH "module ([a-z_0-9.:]+)" declaration "${declaration}")
      # CMake and Clang both spell the partition `a:b` as `a-b.pcm`.
      string(REPLACE ":" "-" unit "${CMAKE_MATCH_1}")
      cubist_ship_interface(${unit} "${binaries}/CMakeFiles/cubist_${library}.dir/${unit}.pcm")
      cubist_remap(remaps file "${sources}/${file}" "modules/${library}/${file}")
    endforeach()
  endforeach()

  if(CUBIST_STD_INTERFACE)
    cubist_ship_interface(std "${CUBIST_STD_INTERFACE}")
    set(headers "${PROJECT_BINARY_DIR}/precompiled/include")
    install(DIRECTORY "${headers}/" DESTINATION "${CUBIST_DATA_FOLDER}/std")
    cubist_remap(remaps directory-remap "${headers}" std)
  endif()

  cubist_write_overlay("${PROJECT_BINARY_DIR}/${CUBIST_DATA_FOLDER}/sources.json")
  cubist_write_overlay("${CMAKE_CURRENT_BINARY_DIR}/sources.json" ${remaps})
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/sources.json" DESTINATION "${CUBIST_DATA_FOLDER}")

  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" --version OUTPUT_VARIABLE version)
  string(REGEX MATCH "^[^\n]*" version "${version}")
  cubist_json_string(version "${version}")
  cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH toolchain)
  cmake_path(GET toolchain PARENT_PATH toolchain)
  cubist_json_string(toolchain "${toolchain}")
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/${folder}/compiler.json" @ONLY
       CONTENT "{\"version\": @version@, \"toolchain\": @toolchain@}\n")
  install(FILES "${PROJECT_BINARY_DIR}/${folder}/compiler.json" DESTINATION "${folder}")
endfunction()
