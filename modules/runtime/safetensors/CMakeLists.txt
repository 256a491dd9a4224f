cubist_add_module(safetensors
  INTERFACES file.cppm header.cppm safetensors.cppm
  SOURCES file.cpp header.cpp safetensors.cpp
  IMPORTS cubist::runtime
  USES nlohmann_json::nlohmann_json)
