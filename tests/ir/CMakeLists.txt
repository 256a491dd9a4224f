add_library(cubist_test_recorder STATIC)
target_sources(cubist_test_recorder PUBLIC FILE_SET CXX_MODULES FILES recorder.cppm)
target_link_libraries(cubist_test_recorder PUBLIC cubist::ir)
cubist_set_flags(cubist_test_recorder)

cubist_add_test(ir
  SOURCES binding.cpp schedule.cpp semantics.cpp simplify.cpp verify.cpp
  IMPORTS cubist_test_recorder)
