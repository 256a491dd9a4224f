cubist_add_module(command
  INTERFACES command.cppm commands.cppm input_files.cppm inputs.cppm option.cppm outputs.cppm
             selection.cppm simulation.cppm source.cppm spellings.cppm
  SOURCES command.cpp emit.cpp input_files.cpp inputs.cpp inspect.cpp option.cpp outputs.cpp run.cpp
          selection.cpp simulation.cpp size_class.cpp source.cpp spellings.cpp tune.cpp
  IMPORTS cubist::operation_core
  USES cubist::cuda cubist::files cubist::inspect cubist::ir cubist::safetensors CLI11::CLI11)
# Parsing a few arguments needs no speed, and optimising CLI11 would double this build.
set_source_files_properties(command.cpp emit.cpp input_files.cpp inspect.cpp option.cpp outputs.cpp
                            run.cpp selection.cpp simulation.cpp size_class.cpp source.cpp
                            spellings.cpp tune.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(command.cpp PROPERTIES
                            COMPILE_DEFINITIONS CUBIST_VERSION="${PROJECT_VERSION}")

if(PROJECT_IS_TOP_LEVEL OR CUBIST_BUILD_TESTS)
  set(CUBIST_PACKAGES_LIBRARIES OFF)
  cubist_add_module(file_commands
    INTERFACES files.cppm project.cppm
    SOURCES files.cpp new.cpp
    IMPORTS cubist::command
    USES cubist::builder cubist::files cubist::process CLI11::CLI11)
  set_source_files_properties(files.cpp new.cpp PROPERTIES COMPILE_OPTIONS -O0)
  cubist_add_program(cubist SOURCES main.cpp IMPORTS cubist::file_commands cubist::kernels)
endif()
