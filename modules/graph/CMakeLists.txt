cubist_add_module(graph
  INTERFACES dag.cppm executor.cppm graph.cppm lowering.cppm nodes.cppm ops.cppm
  SOURCES calls.cpp dag.cpp executor.cpp inference.cpp layers.cpp lowering.cpp nodes.cpp ops.cpp
          parameters.cpp quantised.cpp
  IMPORTS cubist::operation_core cubist::safetensors)

# These run once for each node, so optimising them would slow the build and gain nothing.
set_source_files_properties(calls.cpp dag.cpp inference.cpp layers.cpp lowering.cpp nodes.cpp ops.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)
