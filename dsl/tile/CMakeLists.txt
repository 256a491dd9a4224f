cubist_add_module(tile
  INTERFACES
    activity.cppm async_copy.cppm cluster.cppm column_order.cppm convert.cppm copy.cppm digits.cppm
    gather.cppm layout.cppm lines.cppm mma.cppm mma_token.cppm node.cppm partials.cppm product.cppm
    random.cppm reduce.cppm register_layout.cppm register_tile.cppm ring.cppm ring_cursor.cppm
    row_window.cppm row_window_state.cppm schedule.cppm shared_tile.cppm sort.cppm state.cppm
    store_executor.cppm team.cppm tile.cppm tma_sites.cppm transfer.cppm
  SOURCES
    activity.cpp async_copy.cpp cluster.cpp column_order.cpp convert.cpp copy_fragments.cpp
    copy_registers.cpp copy_shared.cpp digits.cpp gather.cpp layout.cpp lines.cpp mma.cpp node.cpp
    partials.cpp product_fma.cpp product_mma_sync.cpp product_operands.cpp product_wgmma.cpp
    random.cpp reduce.cpp register_elements.cpp register_layout.cpp register_parts.cpp ring.cpp
    row_window.cpp row_window_copy.cpp scan.cpp schedule.cpp shared_tile.cpp sort.cpp team.cpp
    tile_variable.cpp tma_origins.cpp tma_sites.cpp tma_store.cpp tma_waits.cpp transfer.cpp
  IMPORTS cubist::thread)
