cubist_add_kernels(rows SHARED SOURCES rows.cpp ARCHITECTURES 90a SHAPES ${ROW_SHAPES})
target_include_directories(rows PRIVATE include)
target_compile_definitions(rows PRIVATE FACTOR=3)
