cubist_add_module(operation
  INTERFACES description.cppm forms.cppm operands.cppm operation.cppm settings.cppm
  SOURCES forms.cpp operands.cpp
  IMPORTS cubist::cubist cubist::operation_core cubist::untyped)
