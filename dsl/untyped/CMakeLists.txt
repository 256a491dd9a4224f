cubist_add_module(untyped INTERFACES untyped.cppm SOURCES untyped.cpp IMPORTS cubist::thread)
set_source_files_properties(untyped.cpp PROPERTIES COMPILE_OPTIONS -O0)
