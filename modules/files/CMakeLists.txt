cubist_add_module(files INTERFACES files.cppm SOURCES files.cpp IMPORTS cubist::ir)
