cubist_add_module(tile
  INTERFACES
    copy.cppm layout.cppm mma.cppm register_tile.cppm ring.cppm schedule.cppm shared_tile.cppm
    state.cppm team.cppm tile.cppm transfer.cppm
    mma_token.cppm
    async_copy.cppm
  SOURCES
    async_copy.cpp
    copy_fragments.cpp copy_registers.cpp copy_shared.cpp layout.cpp mma.cpp register_tile.cpp
    ring.cpp schedule.cpp shared_tile.cpp team.cpp transfer.cpp
  IMPORTS cubist::thread)
