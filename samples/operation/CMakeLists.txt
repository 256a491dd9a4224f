cubist_add_module(sample_quantise INTERFACES quantise.cppm IMPORTS cubist::operation)
set_source_files_properties(quantise.cppm PROPERTIES COMPILE_OPTIONS -O0)
cubist_add_kernels(shipped_quantise SOURCES exports.cpp IMPORTS cubist::sample_quantise
                   ARCHITECTURES 89 90a 120)
cubist_add_lesson(23_operation cubist::command cubist::lowering cubist::sample_quantise
                  shipped_quantise)
