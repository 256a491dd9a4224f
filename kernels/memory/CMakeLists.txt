cubist_add_module(reference_memory
  INTERFACES norms/reference.cppm SOURCES norms/reference.cpp
  IMPORTS cubist::reference)

# What a call runs when its kernel is loaded already, and the references.
set(host_sources
  common/row_tiling.cpp common/size_classes.cpp common/views.cpp map/map.cpp norms/norms.cpp
  norms/rowwise.cpp norms/schedule.cpp pool/pool.cpp random/random.cpp reduce/operators.cpp
  reduce/reduce.cpp reduce/reference.cpp scan/scan.cpp)

cubist_add_kernel_module(memory_kernels
  INTERFACES
    memory.cppm common/functions.cppm common/partials.cppm common/row_tiling.cppm
    common/size_classes.cppm common/tiling.cppm common/views.cppm map/kernel.cppm map/map.cppm
    norms/norms.cppm norms/rowwise.cppm norms/schedule.cppm norms/statistics.cppm pool/pool.cppm
    random/random.cppm reduce/operators.cppm reduce/reduce.cppm reduce/reducer.cppm scan/scan.cppm
  SOURCES
    ${host_sources} common/partials.cpp map/kernel.cpp norms/kernel.cpp norms/statistics.cpp
    pool/kernel.cpp random/kernel.cpp reduce/kernel.cpp reduce/reducer.cpp scan/kernel.cpp
  IMPORTS cubist::gelu cubist::operation cubist::reference_memory)
set_source_files_properties(${host_sources} PROPERTIES COMPILE_OPTIONS -O1)
