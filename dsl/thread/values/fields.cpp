module;
#include <algorithm>
#include <cstddef>
#include <vector>

module cubist.thread;

namespace cubist::detail {

void check_field_list(StructLayout layout, bool needs_order) {
  std::vector<FieldLayout>& fields = layout.fields;
  if (needs_order && !std::ranges::is_sorted(fields, {}, &FieldLayout::offset)) {
    refuse("a parameter's field_list() must name the struct's members in their order");
  }
  std::ranges::sort(fields, {}, &FieldLayout::offset);
  if (std::ranges::adjacent_find(fields, {}, &FieldLayout::offset) != fields.end()) {
    refuse("this struct's field_list() names a member twice; list each member once");
  }
  // A gap that is too large to be padding must hold a member.
  bool has_gap = false;
  i64 end = 0;
  for (const FieldLayout& field : fields) {
    has_gap = has_gap || field.offset - end >= layout.alignment;
    end = field.offset + field.size;
  }
  has_gap = has_gap || (end > 0 && layout.size - end >= layout.alignment);
  if (layout.has_more_members || (has_gap && !layout.is_polymorphic)) {
    refuse(
        "this struct's field_list() leaves out a member, which would keep its first value; list "
        "every member");
  }
}

}  // namespace cubist::detail
