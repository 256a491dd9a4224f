cubist_add_module(reference
  INTERFACES reference.cppm
  SOURCES comparison.cpp matmul.cpp tensors.cpp
  IMPORTS cubist::runtime)

cubist_add_module(reference_attention
  INTERFACES attention.cppm SOURCES attention.cpp
  IMPORTS cubist::reference)

cubist_add_module(reference_memory
  INTERFACES memory.cppm SOURCES memory.cpp
  IMPORTS cubist::reference)

cubist_add_module(reference_conv
  INTERFACES conv.cppm SOURCES conv.cpp
  IMPORTS cubist::reference)
