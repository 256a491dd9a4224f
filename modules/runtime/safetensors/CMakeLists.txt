cubist_add_module(safetensors
  INTERFACES header.cppm safetensors.cppm
  SOURCES header.cpp safetensors.cpp
  IMPORTS cubist::runtime
  USES cubist::files nlohmann_json::nlohmann_json)
