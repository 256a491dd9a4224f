cubist_add_module(reference_attention
  INTERFACES reference.cppm SOURCES reference.cpp
  IMPORTS cubist::operation_core cubist::reference)

cubist_add_kernel_module(attention
  INTERFACES attention.cppm description.cppm merge.cppm plan.cppm schedule.cppm softmax.cppm
  SOURCES call.cpp check.cpp decode.cpp example.cpp kernel.cpp merge.cpp prefill.cpp schedule.cpp
          score_function.cpp size_class.cpp softmax.cpp tiling.cpp
  IMPORTS cubist::operation
  USES cubist::reference_attention)

# These run in every call, or in the first call of every length.
set_source_files_properties(call.cpp check.cpp size_class.cpp PROPERTIES COMPILE_OPTIONS -O1)
