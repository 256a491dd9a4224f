cubist_add_module(loadable
  INTERFACES loadable.cppm file.cppm kernel.cppm listing.cppm specialisations.cppm
  SOURCES exports.cpp file.cpp kernel.cpp listing.cpp specialise.cpp
  IMPORTS cubist::cubist cubist::untyped)
set_source_files_properties(file.cpp listing.cpp PROPERTIES COMPILE_OPTIONS -O0)

configure_file(list_kernels.inc "${PROJECT_BINARY_DIR}/${CUBIST_DATA_FOLDER}/list_kernels.inc" COPYONLY)
if(CUBIST_PACKAGES_LIBRARIES)
  install(FILES list_kernels.inc DESTINATION "${CUBIST_DATA_FOLDER}")
endif()
