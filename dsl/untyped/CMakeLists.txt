cubist_add_module(untyped
  INTERFACES lines.cppm tiles.cppm untyped.cppm SOURCES tiles.cpp untyped.cpp IMPORTS cubist::tile)
set_source_files_properties(tiles.cpp untyped.cpp PROPERTIES COMPILE_OPTIONS -O0)
