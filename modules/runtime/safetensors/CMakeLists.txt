cubist_add_module(safetensors
  INTERFACES formats.cppm header.cppm safetensors.cppm
  SOURCES companions.cpp header.cpp kinds.cpp npy.cpp safetensors.cpp shards.cpp
  IMPORTS cubist::runtime
  USES cubist::files nlohmann_json::nlohmann_json)
