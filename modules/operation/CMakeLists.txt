cubist_add_module(operation_core
  INTERFACES call.cppm core.cppm kernels.cppm operands.cppm run.cppm settings.cppm
  SOURCES call.cpp comparison.cpp kernels.cpp operands.cpp pick.cpp run.cpp settings.cpp tuning.cpp
  IMPORTS cubist::dispatch cubist::reference
  USES cubist::files)
