cubist_add_kernel_module(attention_trial
  INTERFACES trial.cppm SOURCES trial.cpp
  IMPORTS cubist::attention cubist::reference_attention cubist::testing)

cubist_add_test(attention
  SOURCES call_test.cpp code_test.cpp lengths_test.cpp operation_test.cpp results_test.cpp
  IMPORTS cubist::attention_trial cubist::clang_cuda cubist::cuda)

# Both kernels through the command, which fails on a wrong result or a hazard.
foreach(queries 1 70)
  add_test(NAME "attention: cubist run, with ${queries} queries"
           COMMAND cubist run attention --device sim --causal --scale 0.2 --batch 2 --hq 4 --hkv 2
                   --sq ${queries} --sk 150 --d 64)
  set_tests_properties("attention: cubist run, with ${queries} queries" PROPERTIES LABELS attention)
endforeach()
