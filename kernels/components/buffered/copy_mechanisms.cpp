module;
#include <optional>
#include <string>
#include <vector>

module cubist.kernels.components;

namespace cubist {

void AsyncCopyGroups::copy(const Address& to, const Address& from, const Value<u32>& valid_bytes,
                           Here here) {
  copy_async(to, from, 16, valid_bytes, here);
}

CountedCopies::CountedCopies(Scope& s)
    : landed_(s.mbarrier("buffer landed", s.block_size())), parity_(0U, "buffer_parity") {}

void CountedCopies::commit(Here here) {
  landed_.arrive(MemoryScope::block, here);
}

void CountedCopies::wait(Here here) {
  landed_.wait(parity_, MemoryScope::block, here);
  parity_ ^= 1;
}

void CountedCopies::release(Here here) {
  proxy_fence(here);
}

const MBarrier& CountedCopies::expecting(const Value<u32>& bytes) const {
  landed_.expect(bytes);
  return landed_;
}

void BulkCopies::copy(const Address& to, const Address& from, const Value<u32>& bytes, Here here) {
  const CallSite site{here};
  bulk_load(to, from, bytes, expecting(bytes));
}

void TensorCopies::copy(const Address& to, const TensorMap& map, const Value<i32>& outer,
                        const Value<i32>& inner, Here here) {
  const CallSite site{here};
  map.load(to, {outer, inner}, expecting(map.box_bytes()));
}

}  // namespace cubist
