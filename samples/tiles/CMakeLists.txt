# cubist_add_tile_lesson(NN name [libraries...]): the lesson NN_name.cpp, and the module name.cppm,
# which holds its kernel and launch. bench/race and tests/mutation import the module too.
function(cubist_add_tile_lesson number name)
  cubist_add_module(tile_${name} INTERFACES ${name}.cppm IMPORTS cubist::cubist)
  set_source_files_properties(${name}.cppm PROPERTIES COMPILE_OPTIONS -O0)
  set_property(GLOBAL APPEND PROPERTY CUBIST_TILE_SAMPLES cubist::tile_${name})
  cubist_add_lesson(${number}_${name} cubist::tile_${name} ${ARGN})
endfunction()

# Without products.
cubist_add_tile_lesson(14 softmax cubist::reference_memory)
cubist_add_tile_lesson(15 layer_norm cubist::reference_memory)
cubist_add_tile_lesson(16 layer_norm_backward)
cubist_add_tile_lesson(17 dropout_residual)
cubist_add_tile_lesson(18 cross_entropy)
cubist_add_tile_lesson(19 rope)
cubist_add_tile_lesson(20 router)

# With a ring.
cubist_add_tile_lesson(21 matmul)
cubist_add_tile_lesson(11 attention cubist::reference_attention)

# With many products.
cubist_add_tile_lesson(22 gated_delta_rule)
