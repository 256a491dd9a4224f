cubist_add_module(testing
  INTERFACES testing.cppm SOURCES testing.cpp
  IMPORTS cubist::runtime
  USES cubist::clang_cuda cubist::reference Catch2::Catch2)
