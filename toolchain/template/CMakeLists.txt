# The files that `cubist new` copies.
foreach(file CMakeLists.txt CMakePresets.json README.md gitignore kernels.cppm test.cpp)
  configure_file(project/${file} "${PROJECT_BINARY_DIR}/${CUBIST_DATA_FOLDER}/template/${file}" COPYONLY)
  install(FILES project/${file} DESTINATION "${CUBIST_DATA_FOLDER}/template")
endforeach()
