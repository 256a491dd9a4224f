set(internal_partitions fold.cppm mapping.cppm norms.cppm partials.cppm tiling.cppm views.cppm)
cubist_add_kernel_module(memory_kernels
  INTERFACES functions.cppm job.cppm memory.cppm ${internal_partitions}
  SOURCES
    fold.cpp job.cpp map.cpp mapping.cpp normalise.cpp norms.cpp partials.cpp pool.cpp random.cpp
    reduce.cpp scan.cpp tiling.cpp views.cpp
  IMPORTS cubist::kernels_common cubist::untyped)

cubist_add_module(reference_memory
  INTERFACES reference.cppm SOURCES reference.cpp IMPORTS cubist::reference)
