cubist_add_module(sim_harness
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS cubist::cubist
  USES Catch2::Catch2)

cubist_add_test(sim
  SOURCES barriers.cpp copies.cpp data.cpp modes.cpp races.cpp tensor_cores.cpp
  IMPORTS cubist::sim_harness)
