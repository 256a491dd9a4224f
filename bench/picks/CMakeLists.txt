cubist_add_kernel_module(bench_picks
  INTERFACES picks.cppm
  SOURCES convolutions.cpp gemms.cpp rank.cpp rankings.cpp timer.cpp
  IMPORTS cubist::bench_toolbox cubist::gemm_model
  USES cubist::conv nlohmann_json::nlohmann_json)

cubist_add_program(cubist-rank SOURCES main.cpp IMPORTS cubist::bench_picks CLI11::CLI11)
