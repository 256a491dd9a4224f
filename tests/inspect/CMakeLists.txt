cubist_add_test(inspect SOURCES lines.cpp remarks.cpp resources.cpp roles.cpp traces.cpp
                IMPORTS cubist::clang_cuda cubist::inspect cubist::sample_gemm cubist::testing
                        cubist_cuda_headers nlohmann_json::nlohmann_json)
