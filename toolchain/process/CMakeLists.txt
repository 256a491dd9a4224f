cubist_add_module(process INTERFACES process.cppm SOURCES process.cpp IMPORTS cubist::ir
                  USES cubist::files)
