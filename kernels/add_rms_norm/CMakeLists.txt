cubist_add_module(add_rms_norm INTERFACES add_rms_norm.cppm SOURCES add_rms_norm.cpp
                  IMPORTS cubist::memory_kernels cubist::operation)
