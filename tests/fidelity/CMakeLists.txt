cubist_add_module(probes
  INTERFACES probes.cppm
  SOURCES copies.cpp numbers.cpp probes.cpp products.cpp
  IMPORTS cubist::cubist)
set_source_files_properties(copies.cpp products.cpp record.cpp PROPERTIES COMPILE_OPTIONS -O0)

cubist_add_program(record-fidelity SOURCES record.cpp IMPORTS cubist::probes cubist::safetensors)
cubist_add_test(fidelity SOURCES fidelity.cpp IMPORTS cubist::probes cubist::safetensors cubist::testing)
