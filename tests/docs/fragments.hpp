// What an example in the manual may take for granted, unless it is a whole file.
#include <algorithm>
#include <array>
#include <boost/hana/define_struct.hpp>
#include <cmath>
#include <compare>
#include <cstdio>
#include <fstream>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

import cubist;
import cubist.command;
import cubist.dispatch;
import cubist.dlpack;
import cubist.inspect;
import cubist.kernels;
import cubist.kernels.components;
import cubist.kernels.lowering;
import cubist.kernels.tuning;
import cubist.operation;
import cubist.reference;
import cubist.safetensors;
import cubist.untyped;

using namespace cubist;

using View = const TensorView&;
