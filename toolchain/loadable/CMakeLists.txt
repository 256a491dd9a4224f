cubist_add_module(loadable
  INTERFACES loadable.cppm file.cppm kernel.cppm listing.cppm specialisations.cppm
  SOURCES exports.cpp file.cpp guard.cpp kernel.cpp listing.cpp specialise.cpp
  IMPORTS cubist::cubist cubist::untyped cubist::exports)
set_source_files_properties(file.cpp listing.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(CUBIST_PACKAGES_LIBRARIES)
  foreach(file initialisers.ld list_kernels.inc)
    configure_file(${file} "${PROJECT_BINARY_DIR}/${CUBIST_DATA_FOLDER}/${file}" COPYONLY)
    install(FILES ${file} DESTINATION "${CUBIST_DATA_FOLDER}")
  endforeach()
endif()
