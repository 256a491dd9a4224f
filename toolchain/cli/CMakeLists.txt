cubist_add_program(cubist
  SOURCES attention.cpp
          conv.cpp emit.cpp input_files.cpp inputs.cpp inspect.cpp main.cpp matmul.cpp option.cpp outputs.cpp
          rowwise.cpp run.cpp simulation.cpp size_class.cpp spellings.cpp tune.cpp
  IMPORTS cubist::attention cubist::reference_attention
          cubist::files cubist::inspect cubist::kernels cubist::reference cubist::safetensors cubist::tuning
          cubist::conv cubist::memory_kernels cubist::reference_memory CLI11::CLI11)
target_sources(cubist PRIVATE FILE_SET CXX_MODULES
               FILES cli.cppm input_files.cppm inputs.cppm operation.cppm option.cppm outputs.cppm
                     simulation.cppm spellings.cppm)
# Parsing a few arguments needs no speed, and optimising CLI11 would double this build.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0
                            COMPILE_DEFINITIONS CUBIST_VERSION="${PROJECT_VERSION}")
