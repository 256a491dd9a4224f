cubist_add_module(wgmma_scan INTERFACES wgmma_scan.cppm SOURCES wgmma_scan.cpp)

cubist_add_module(testing
  INTERFACES testing.cppm SOURCES testing.cpp
  IMPORTS cubist::runtime
  USES cubist::clang_cuda cubist::reference cubist::wgmma_scan Catch2::Catch2)
