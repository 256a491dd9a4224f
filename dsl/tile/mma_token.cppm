export module cubist.tile:mma_token;

import cubist.thread;

export namespace cubist {

/// A product that was started. `mma_wait` and a slot's `release` take it.
class MmaToken : public detail::Handle<MmaToken> {
 public:
  MmaToken(const MmaToken&) = default;
  using detail::Handle<MmaToken>::operator=;

  static MmaToken of_newest_group();

  /// The groups that every thread which gets here has started since.
  [[nodiscard]] int later_groups() const;

 private:
  explicit MmaToken(int groups) : groups_(groups) {}

  friend detail::Handle<MmaToken>;
  MmaToken& operator=(const MmaToken&) && = default;  // a temporary cannot be assigned to

  int groups_;  ///< that had been started, with this one
};

}  // namespace cubist
