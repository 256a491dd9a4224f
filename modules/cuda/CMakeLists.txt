cubist_add_module(cuda
  INTERFACES
    cuda.cppm text.cppm
    device/arithmetic.cppm device/atomics.cppm device/body.cppm device/code.cppm
    device/conversions.cppm device/copies.cppm device/guards.cppm
    device/in_flight.cppm device/integers.cppm device/kernel.cppm
    device/memory.cppm device/pins.cppm device/placed_helpers.cppm device/prelude.cppm
    device/tables.cppm device/tensor_cores.cppm
    device/threads.cppm device/timeouts.cppm device/usage.cppm device/user_text.cppm
    device/variables.cppm
    host/c_api.cppm host/plan.cppm host/signature.cppm host/support.cppm host/symbols.cppm
  SOURCES
    device/source.cpp host/library.cpp host/support_arguments.cpp host/support_driver.cpp
    host/support_launch.cpp host/support_sizes.cpp spilling_roles.cpp warnings.cpp
  IMPORTS cubist::ir)
target_link_libraries(cubist_cuda PRIVATE ${CMAKE_DL_LIBS})
