get_property(samples GLOBAL PROPERTY CUBIST_TILE_SAMPLES)
cubist_add_module(bench_race INTERFACES request.cppm SOURCES samples.cpp
                  IMPORTS cubist::cubist ${samples})
cubist_add_program(cubist-sample-kernel SOURCES main.cpp
                   IMPORTS cubist::bench_race cubist::cuda cubist::files)
set_source_files_properties(main.cpp samples.cpp PROPERTIES COMPILE_OPTIONS -O0)
