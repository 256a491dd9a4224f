add_subdirectory(thread)
add_subdirectory(tile)
add_subdirectory(untyped)
add_subdirectory(inspect)

cubist_add_module(cubist INTERFACES cubist.cppm IMPORTS cubist::tile)
add_subdirectory(operation)
