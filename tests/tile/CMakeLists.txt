cubist_add_module(tile_harness INTERFACES harness.cppm
                  IMPORTS cubist::cubist cubist::reference cubist::testing)

cubist_add_module(tile_cases INTERFACES cases.cppm IMPORTS cubist::tile_harness)

cubist_add_test(tile LABEL conformance
  SOURCES
    arrays_test.cpp async_copy_test.cpp copy_test.cpp gather_test.cpp handover_test.cpp
    layout_test.cpp lines_test.cpp manual_test.cpp mma_test.cpp names_test.cpp pins_test.cpp
    product_test.cpp promises_test.cpp reduce_test.cpp register_tile_test.cpp residency_test.cpp
    ring_test.cpp schedule_test.cpp shared_tile_test.cpp size_test.cpp store_order_test.cpp
    store_test.cpp tile_pointer_test.cpp window_test.cpp
  IMPORTS cubist::inspect cubist::tile_cases cubist::tile_harness)
