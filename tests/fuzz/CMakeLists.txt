cubist_add_test(fuzz
  SOURCES forms.cpp generator.cpp harness.cpp operations.cpp programs.cpp values.cpp
  IMPORTS cubist_test_recorder cubist::testing)
target_sources(test-fuzz PRIVATE FILE_SET CXX_MODULES
               FILES forms.cppm fuzz.cppm harness.cppm values.cppm)
