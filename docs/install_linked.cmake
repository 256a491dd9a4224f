# Installs into `manual` each source file, folder and result of `checkout` that a page links to.
cmake_path(ABSOLUTE_PATH manual BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
file(GLOB top_pages "${checkout}/*.md")
file(GLOB_RECURSE pages "${checkout}/docs/*.md")

foreach(page IN LISTS top_pages pages)
  file(READ "${page}" text)
  # An unmatched bracket would keep CMake from splitting the list.
  string(REPLACE "](" "<link>" text "${text}")
  string(REGEX MATCHALL "<link>[A-Za-z0-9_./-]+" links "${text}")
  list(TRANSFORM links REPLACE "<link>|/$" "")

  cmake_path(GET page PARENT_PATH page_folder)
  foreach(link IN LISTS links)
    cmake_path(ABSOLUTE_PATH link BASE_DIRECTORY "${page_folder}" NORMALIZE OUTPUT_VARIABLE target)
    cmake_path(RELATIVE_PATH target BASE_DIRECTORY "${checkout}" OUTPUT_VARIABLE path)
    if(EXISTS "${target}" AND NOT path MATCHES "^(docs|samples|build|\\.\\.?)(/|$)")
      cmake_path(GET path PARENT_PATH folder)
      file(INSTALL "${target}" DESTINATION "${manual}/${folder}" USE_SOURCE_PERMISSIONS
           PATTERN __pycache__ EXCLUDE)
    endif()
  endforeach()
endforeach()
