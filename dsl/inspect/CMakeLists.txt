cubist_add_module(inspect
  INTERFACES inspect.cppm
  SOURCES drawing.cpp escapes.cpp inspection.cpp trace.cpp
  IMPORTS cubist::cubist
  USES nlohmann_json::nlohmann_json)
set_source_files_properties(drawing.cpp inspection.cpp PROPERTIES COMPILE_OPTIONS -O0)
