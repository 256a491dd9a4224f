cubist_add_module(reference
  INTERFACES product.cppm reference.cppm
  SOURCES comparison.cpp matmul.cpp product.cpp tensors.cpp
  IMPORTS cubist::runtime)
