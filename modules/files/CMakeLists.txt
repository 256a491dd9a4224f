cubist_add_module(files
  INTERFACES files.cppm
  SOURCES files.cpp text.cpp
  IMPORTS cubist::ir
  USES nlohmann_json::nlohmann_json)
