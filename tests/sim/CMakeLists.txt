cubist_add_module(sim_harness
  INTERFACES harness.cppm SOURCES harness.cpp
  IMPORTS cubist::cubist
  USES Catch2::Catch2)

cubist_add_test(sim
  SOURCES atomics.cpp barriers.cpp copies.cpp data.cpp loops.cpp meetings.cpp modes.cpp races.cpp
          tensor_cores.cpp
  IMPORTS cubist::sim_harness)
