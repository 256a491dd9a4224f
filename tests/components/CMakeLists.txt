cubist_add_test(components
  SOURCES config_names_test.cpp scheduler_test.cpp small_matmul_test.cpp
  IMPORTS cubist::components cubist::reference cubist::testing)
