cubist_add_module(reference
  INTERFACES reference.cppm
  SOURCES comparison.cpp matmul.cpp tensors.cpp
  IMPORTS cubist::runtime)
