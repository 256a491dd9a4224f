add_subdirectory(thread)
add_subdirectory(tile)
add_subdirectory(untyped)

cubist_add_module(cubist INTERFACES cubist.cppm IMPORTS cubist::tile)
