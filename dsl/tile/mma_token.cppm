export module cubist.tile:mma_token;

import cubist.thread;

export namespace cubist {

/// A product that was started. `mma_wait` and a slot's `release` take it.
class MmaToken : public detail::Handle<MmaToken> {
 public:
  MmaToken(const MmaToken&) = default;
  using detail::Handle<MmaToken>::operator=;

  static MmaToken of_newest_group() { return MmaToken{}; }

  /// The groups that every thread which gets here has started since.
  [[nodiscard]] int later_groups() const {
    return detail::current_block() == block_ ? detail::mma_groups_in_block() - groups_ : 0;
  }

 private:
  MmaToken() = default;

  friend detail::Handle<MmaToken>;
  MmaToken& operator=(const MmaToken&) && = default;  // a temporary cannot be assigned to

  u32 block_ = detail::current_block();
  int groups_ = detail::mma_groups_in_block();
};

}  // namespace cubist
