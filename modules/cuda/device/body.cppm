// The text of a kernel's body as it grows, and the expression that stands for each value in it.
module;
#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

module cubist.cuda:body;

import cubist.ir;
import :code;
import :text;
import :usage;

namespace cubist::cuda {

class Body {
 public:
  Body(const ir::Kernel& kernel, const ir::Locations& locations, const Usage& usage, Names& names,
       bool line_directives)
      : kernel_(&kernel),
        locations_(&locations),
        usage_(&usage),
        names_(&names),
        values_(kernel.values.size()) {
    if (!line_directives) {
      return;
    }
    ir::walk(kernel.body, [&](const ir::Operation& operation) {
      if (directive_.empty()) {
        direct_to(operation.location);
      }
    });
  }

  /// What ties the next line to the user's C++, if anything does. At first, to the kernel's start.
  [[nodiscard]] const std::string& directive() const { return directive_; }

  [[nodiscard]] const std::string& text() const { return text_; }

  /// Where the statements that follow come from.
  void locate(ir::LocationId location) { location_ = location; }
  [[nodiscard]] ir::LocationId location() const { return location_; }

  void line(std::string_view code) {
    if (!directive_.empty()) {
      direct_to(location_);
      return plain_line(code);
    }
    text_ += wrapped(code, 2 * depth_);
    if (location_ != ir::LocationId::unknown) {
      const ir::Location& location = (*locations_)[location_];
      std::string place =
          concat(comment_text(split(location.file, "/").back()), ':', location.line);
      if (place != last_place_) {
        text_ += "  // " + place;
        last_place_ = std::move(place);
      }
    }
    text_ += '\n';
  }

  void statement(const Code& code) { line(code.text + ';'); }

  /// Under a directive it is not wrapped, since its second half would count as the user's next
  /// line.
  void plain_line(std::string_view code) {
    text_ += directive_.empty() ? wrapped(code, 2 * depth_)
                                : concat(directive_, std::string(2 * depth_, ' '), code);
    text_ += '\n';
  }

  void open(std::string_view head) {
    line(concat(head, " {"));
    ++depth_;
  }

  void open_else() {
    --depth_;
    plain_line("} else {");
    ++depth_;
  }

  void close() {
    --depth_;
    plain_line("}");
  }

  [[nodiscard]] Code operator[](ir::ValueId value) const {
    const ir::ValueInfo& info = (*kernel_)[value];
    return info.constant ? literal(info.type, *info.constant) : values_[ir::index(value)];
  }

  /// Whether the value is an expression that no statement holds yet.
  [[nodiscard]] bool is_pending(ir::ValueId value) const { return pending_[ir::index(value)]; }

  /// The value as a literal or a name, which can be repeated and never changes.
  Code settled(ir::ValueId value) {
    const Code code = (*this)[value];
    if (is_pending(value)) {
      declare(value, code);
    }
    return (*this)[value];
  }

  /// Gives a value a name, which the caller declares.
  std::string name(ir::ValueId value, std::string_view fallback = "v", std::string_view hint = "") {
    const ir::ValueInfo& info = (*kernel_)[value];
    std::string claimed = names_->claim(info.name.empty() ? hint : info.name, fallback);
    bind(value, identifier(claimed, info.type));
    return claimed;
  }

  /// Lets a name or a literal stand for the value.
  void bind(ir::ValueId value, Code code) {
    code.type = (*kernel_)[value].type;
    values_[ir::index(value)] = std::move(code);
    set_pending(value, false);
  }

  /// Keeps `code` for the value's user to inline, or else declares a constant. Under directives it
  /// is never inlined, which would move it to its user's line.
  void define(ir::ValueId value, const Code& code, std::string_view hint = "") {
    constexpr std::size_t longest_inlined = 56;
    if (code.constant) {
      bind(value, code);
    } else if (usage_->may_inline(value) && (*kernel_)[value].name.empty() &&
               code.text.size() <= longest_inlined && directive_.empty()) {
      bind(value, code);
      set_pending(value, true);
    } else {
      declare(value, code, hint);
    }
  }

  /// Places a call that gives any number of results.
  void define_all(const std::vector<ir::ValueId>& results, const Code& code) {
    if (results.empty() || (results.size() == 1 && !usage_->is_used(results.front()))) {
      statement(code);
    } else if (results.size() == 1) {
      define(results.front(), code);
    } else {
      std::vector<std::string> claimed;
      claimed.reserve(results.size());
      for (const ir::ValueId result : results) {
        claimed.push_back(name(result));
      }
      line(concat("const auto [", join(claimed), "] = ", code.text, ';'));
    }
  }

 private:
  void direct_to(ir::LocationId id) {
    if (id != ir::LocationId::unknown) {
      const ir::Location& location = (*locations_)[id];
      // The device compilers refuse, or garble, a file name that needs escapes.
      std::string file = location.file;
      std::ranges::replace_if(
          file, [](char c) { return !is_printable(c) || c == '"' || c == '\\'; }, '_');
      directive_ = concat("#line ", location.line, ' ', string_literal(file), '\n');
    }
  }

  void declare(ir::ValueId value, const Code& code, std::string_view hint = "") {
    line(concat("const ", storage_of((*kernel_)[value].type), ' ', name(value, "v", hint), " = ",
                code.text, ';'));
  }

  void set_pending(ir::ValueId value, bool pending) { pending_[ir::index(value)] = pending; }

  const ir::Kernel* kernel_;
  const ir::Locations* locations_;
  const Usage* usage_;
  Names* names_;
  std::vector<Code> values_;
  std::vector<bool> pending_ = std::vector<bool>(values_.size());
  std::string text_;
  std::size_t depth_ = 1;
  ir::LocationId location_ = ir::LocationId::unknown;
  std::string last_place_;
  std::string directive_;
};

}  // namespace cubist::cuda
