cubist_add_module(sim
  INTERFACES
    sim.cppm verdict.cppm
    accesses.cppm allocation.cppm arrays.cppm clock.cppm code.cppm coherence.cppm lanes.cppm
    machine.cppm memory.cppm operations.cppm promises.cppm reports.cppm shadow.cppm state.cppm
    tensor_core.cppm tensor_map.cppm tracer.cppm
  SOURCES
    addresses.cpp allocation.cpp arrays.cpp atomics.cpp barriers.cpp clock.cpp code.cpp
    coherence.cpp control.cpp copies.cpp counts.cpp deadlocks.cpp dependences.cpp execute.cpp
    fences.cpp launch.cpp loads.cpp mbarriers.cpp memory.cpp products.cpp progress.cpp promises.cpp
    races.cpp registers.cpp remedies.cpp reports.cpp scheduler.cpp shadow.cpp sim.cpp
    tensor_core.cpp tensor_map.cpp transfers.cpp values.cpp verdict.cpp
  IMPORTS cubist::ir)
