import cubist;
import samples.gemm;

void cubist_exports(cubist::Exports& exports) {
  const cubist::TensorSpec square = cubist::shape(256, 256);
  exports.add("square_gemm", samples::gemm, square, square, square);
}
