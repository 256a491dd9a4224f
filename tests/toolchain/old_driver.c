// A driver for CUDA 12.4. It has no other function, since an old driver may lack any of them.
int cuDriverGetVersion(int* version) {  // NOLINT(readability-identifier-naming)
  *version = 12040;
  return 0;
}
