set(internal_partitions crew.cppm fold.cppm mapping.cppm norms.cppm strip.cppm views.cppm)
cubist_add_kernel_module(memory_kernels
  INTERFACES functions.cppm job.cppm memory.cppm ${internal_partitions}
  SOURCES
    crew.cpp fold.cpp job.cpp map.cpp mapping.cpp normalise.cpp norms.cpp pool.cpp random.cpp reduce.cpp
    scan.cpp strip.cpp views.cpp
  IMPORTS cubist::kernels_common cubist::untyped)
