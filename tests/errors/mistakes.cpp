// Mistakes that the C++ compiler must refuse, each above its remedy. A test switches on one.
import cubist;
import cubist.kernels.components;

using namespace cubist;

void control(Scope& s, InOut<i32> x) {
  const auto i = s.thread_index();
#ifdef LOGICAL_AND
  const auto both = i > 0 && x(i - 1) > 0;
#else
  const auto both = s.and_then(i > 0, [&] { return x(i - 1) > 0; });
#endif
#ifdef LOGICAL_OR
  const auto either = i == 0 || x(i - 1) != 1;
#else
  const auto either = s.or_else(i == 0, [&] { return x(i - 1) != 1; });
#endif
#ifdef NATIVE_IF
  if (both & either) {
    x(i) = 0;
  }
#else
  s.if_(both & either, [&] { x(i) = 0; });
#endif
#ifdef NATIVE_IF_ON_A_SIZE
  if (x.extent(0) > 4) {
    x(4) = 0;
  }
#else
  s.if_(x.extent(0) > 4, [&] { x(4) = 0; });
#endif
#ifdef IF_WITH_A_VALUE_AND_NO_ELSE
  s.if_(both, [&] { return i; });
#else
  x(i) = s.if_(both, [&] { return i; }, [] { return 0; });
#endif
}

void types(Value<f32> real, Value<i32> whole, Value<e4m3> small, Out<f32> y) {
#ifdef MIXING_TYPES
  y(0) = real + whole;
#else
  y(0) = real + cast<f32>(whole);
#endif
#ifdef A_FLOAT_BESIDE_AN_INTEGER
  y(1) = cast<f32>(whole * 0.5);
#else
  y(1) = cast<f32>(whole) * 0.5;
#endif
#ifdef ARITHMETIC_ON_FP8
  y(2) = cast<f32>(small + small);
#else
  y(2) = cast<f32>(small) + cast<f32>(small);
#endif
#ifdef A_BIT_CAST_THAT_RESIZES
  y(3) = bit_cast<f32>(small);
#else
  y(3) = bit_cast<f32>(whole);
#endif
}

void tensors([[maybe_unused]] In<f32, 2> in, [[maybe_unused]] Out<f32> out, InOut<f32> both) {
#ifdef WRITING_AN_IN
  in(0, 0) = 1;
#else
  out(0) = 1;
#endif
#ifdef READING_AN_OUT
  both(0) = out(0) + 1;
#else
  out(0) = both(0) + 1;
#endif
#ifdef ADDING_TO_AN_OUT
  out(0) += 1;
#else
  both(0) += 1;
#endif
  [[maybe_unused]] auto element = both(0);
#ifdef ASSIGNING_TO_A_NAMED_ELEMENT
  element = 1;
#else
  both(0) = 1;
#endif
  auto line = both.load<2>({0});
#ifdef ASSIGNING_TO_A_LINES_ELEMENT
  line[0] = 1;
#else
  line = line.with(0, 1);
#endif
#ifdef ASSIGNING_A_VIEW_TO_A_VIEW
  both.slice(0, 2, 2) = both.slice(0, 0, 2);
#else
  both.store({2}, line);
#endif
#ifdef ASSIGNING_AN_OUT_TO_AN_OUT
  out(1) = out(0);
#else
  both(1) = both(0);
#endif
#ifdef A_MISSING_INDEX
  out(0) = in(0);
#else
  out(0) = in(0, 0);
#endif
#ifdef A_FLOAT_INDEX
  out(both(0)) = 1;
#else
  out(cast<i32>(both(0))) = 1;
#endif
}

struct Bare {
  Value<f32> x;
};

struct Named {
  Value<f32> x;
  static constexpr auto fields = field_list(&Named::x);
};

void structs() {
#ifdef A_STRUCT_WITHOUT_FIELDS
  const Var<Bare> point = Bare{1};
#else
  const Var<Named> point = Named{1};
#endif
}

Program signatures() {
#ifdef A_KERNEL_WITHOUT_A_SCOPE
  return expand(sm_90a, types);
#else
  return expand(sm_90a, control);
#endif
}

#ifdef A_CONFIG_THAT_BREAKS_A_RULE
constexpr auto one = checked<Precision<f16>>(PipelineConfig{.splits = 2, .stream_k = true}, sm_90a);
#else
constexpr auto one = checked<Precision<f16>>(PipelineConfig{.stream_k = true}, sm_90a);
#endif
static_assert(one.stream_k);

void tiles(Scope& s, In<bf16, 2> x, Accumulator<f32>& sum) {
#ifdef A_TILE_THAT_IS_TOO_BIG
  constexpr auto spec = checked(TileSpec<bf16>{256, 256}, sm_89);
#else
  constexpr auto spec = checked(TileSpec<bf16>{256, 256}, sm_90a);
#endif
  const SharedTile<bf16> narrow{s, "narrow", spec};
  [[maybe_unused]] const SharedTile<f32> wide{s, "wide", {64, 64}};
#ifdef A_COPY_THAT_CONVERTS
  copy(wide, x.at(0, 0));
#else
  copy(narrow, x.at(0, 0));
#endif
  [[maybe_unused]] const SharedTile<i8> bytes{s, "bytes", {64, 64}};
#ifdef INTEGERS_SUMMED_IN_F32
  mma(sum, bytes, bytes.transposed());
#else
  mma(sum, wide, wide.transposed());
#endif
}
