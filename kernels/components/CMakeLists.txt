cubist_add_module(gelu INTERFACES output/gelu.cppm IMPORTS cubist::cubist)

cubist_add_kernel_module(components
  INTERFACES components.cppm batches.cppm precision.cppm
    output/epilogue.cppm output/epilogues.cppm output/finish.cppm
    output/tile_store.cppm
    pipelined/config.cppm pipelined/main_loop.cppm pipelined/packing.cppm pipelined/pipelined.cppm
    pipelined/scheduler.cppm pipelined/split_sums.cppm pipelined/tile_source.cppm pipelined/tile_writer.cppm
    buffered/buffer_loader.cppm buffered/buffered.cppm buffered/copy_mechanisms.cppm
    buffered/global_matmul.cppm buffered/loading_strategies.cppm buffered/stage.cppm
    buffered/tile_matmul.cppm small/small_matmul.cppm
  SOURCES output/epilogues.cpp pipelined/config_names.cpp pipelined/schedulers.cpp
    pipelined/stream_k.cpp small/small_matmul.cpp
  IMPORTS cubist::cubist cubist::gelu)
