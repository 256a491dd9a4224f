cubist_add_module(cuda
  INTERFACES
    cuda.cppm text.cppm
    device/arithmetic.cppm device/body.cppm device/code.cppm
    device/conversions.cppm device/copies.cppm device/guards.cppm
    device/in_flight.cppm device/integers.cppm device/kernel.cppm
    device/memory.cppm device/placed_helpers.cppm device/prelude.cppm
    device/tables.cppm device/tensor_cores.cppm
    device/threads.cppm device/timeouts.cppm device/usage.cppm device/user_text.cppm
    device/variables.cppm
    host/plan.cppm host/signature.cppm host/support.cppm
  SOURCES
    device/source.cpp host/library.cpp host/support_arguments.cpp host/support_driver.cpp
    host/support_launch.cpp warnings.cpp
  IMPORTS cubist::ir)
