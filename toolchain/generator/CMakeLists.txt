cubist_add_module(exports INTERFACES exports.cppm SOURCES exports.cpp IMPORTS cubist::cubist)
set_source_files_properties(exports.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The main function of the programs that cubist_add_kernels builds and runs.
add_library(cubist_generator STATIC main.cpp)
add_library(cubist::generator ALIAS cubist_generator)
target_link_libraries(cubist_generator PUBLIC cubist::cubist
                      PRIVATE cubist::cuda cubist::clang_cuda cubist::exports cubist::files
                              cubist::operation_core $<BUILD_LOCAL_INTERFACE:cubist_cuda_headers>)
cubist_set_flags(cubist_generator)
