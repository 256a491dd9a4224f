cubist_add_module(sample_models INTERFACES gpt2.cppm resnet.cppm IMPORTS cubist::graph)
cubist_add_program(sample-model SOURCES main.cpp IMPORTS cubist::lowering cubist::sample_models)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
