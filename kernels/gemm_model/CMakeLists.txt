cubist_add_module(gemm_model
  INTERFACES gemm_model.cppm
  SOURCES candidates.cpp estimate.cpp network.cpp size_classes.cpp
  IMPORTS cubist::components
  USES range-v3::range-v3)

# A pick runs these thousands of times, in a debug build too.
set_source_files_properties(candidates.cpp estimate.cpp network.cpp PROPERTIES COMPILE_OPTIONS -O3)
# range-v3 uses libstdc++'s internals.
set_property(SOURCE candidates.cpp APPEND PROPERTY COMPILE_DEFINITIONS CUBIST_TEXTUAL_STD)
