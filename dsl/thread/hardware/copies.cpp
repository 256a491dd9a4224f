module;
#include <vector>

module cubist.thread;

import cubist.ir;
import :expansion;

namespace cubist {

using detail::record;
using ir::Opcode;
using ir::Space;

void copy_async(const Address& to, const Address& from, int bytes, Here here) {
  copy_async(to, from, bytes, Value<u32>{bytes, here}, here);
}

void copy_async(const Address& to, const Address& from, int bytes, const Value<u32>& valid_bytes,
                Here here) {
  const CallSite site{here};
  record(Opcode::copy_async,
         {to.in(Space::shared, "the destination of copy_async()"),
          from.in(Space::global, "the source of copy_async()"), valid_bytes.any()},
         ir::AsyncCopy{bytes});
}

void copy_async_commit(Here here) {
  const CallSite site{here};
  record(Opcode::copy_async_commit);
}

void copy_async_wait(int pending, Here here) {
  const CallSite site{here};
  record(Opcode::copy_async_wait, {}, ir::GroupWait{.pending = pending});
}

void bulk_load(const Address& to, const Address& from, const Value<u32>& bytes,
               const MBarrier& barrier, Here here) {
  const CallSite site{here};
  to.check_run(cast<i32>(bytes), "bulk_load()");
  record(Opcode::bulk_load, {to.in(Space::shared, "the destination of bulk_load()"),
                             from.in(Space::global, "the source of bulk_load()"), bytes.any(),
                             barrier.address().in(Space::shared, "the barrier of bulk_load()")});
}

void bulk_store(const Address& to, const Address& from, const Value<u32>& bytes, Here here) {
  const CallSite site{here};
  to.check_writable();
  from.check_run(cast<i32>(bytes), "bulk_store()");
  record(Opcode::bulk_store, {to.in(Space::global, "the destination of bulk_store()"),
                              from.in(Space::shared, "the source of bulk_store()"), bytes.any()});
}

void bulk_commit(Here here) {
  const CallSite site{here};
  record(Opcode::bulk_commit);
}

void bulk_wait(int pending, Here here) {
  const CallSite site{here};
  record(Opcode::bulk_wait, {}, ir::GroupWait{.pending = pending});
}

void bulk_wait_for_reads(int pending, Here here) {
  const CallSite site{here};
  record(Opcode::bulk_wait, {}, ir::GroupWait{.pending = pending, .reads_only = true});
}

}  // namespace cubist
