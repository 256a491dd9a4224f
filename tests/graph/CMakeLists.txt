cubist_add_module(graph_harness
  INTERFACES harness.cppm SOURCES harness.cpp interpreter.cpp
  IMPORTS cubist::graph cubist::reference cubist::testing)
set_source_files_properties(harness.cpp PROPERTIES COMPILE_OPTIONS -O0)

cubist_add_test(graph
  SOURCES batch_norm_test.cpp call_test.cpp graph_test.cpp lowering_test.cpp ops_test.cpp
  IMPORTS cubist::graph_harness cubist::kernels cubist::lowering cubist::sample_models
          ${CMAKE_DL_LIBS})
add_dependencies(test-graph cubist_fake_driver)
set_source_files_properties(graph_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            "CUBIST_FAKE_DRIVER=\"$<TARGET_FILE:cubist_fake_driver>\"")
