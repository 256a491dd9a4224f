cubist_add_module(sim
  INTERFACES
    allocation.cppm sim.cppm verdict.cppm
    accesses.cppm clock.cppm code.cppm lanes.cppm machine.cppm memory.cppm operations.cppm
    reports.cppm shadow.cppm state.cppm tensor_core.cppm tensor_map.cppm tracer.cppm
  SOURCES
    addresses.cpp barriers.cpp clock.cpp code.cpp control.cpp copies.cpp counts.cpp deadlocks.cpp
    execute.cpp launch.cpp loads.cpp mbarriers.cpp memory.cpp products.cpp races.cpp reports.cpp
    scheduler.cpp shadow.cpp sim.cpp tensor_core.cpp tensor_map.cpp transfers.cpp values.cpp
    allocation.cpp verdict.cpp
  IMPORTS cubist::ir)
