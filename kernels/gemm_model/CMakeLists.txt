cubist_add_module(gemm_model
  INTERFACES gemm_model.cppm
  SOURCES candidates.cpp estimate.cpp network.cpp
  IMPORTS cubist::components
  USES range-v3::range-v3)
