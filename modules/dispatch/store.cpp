// The tables of this process, and their files in the cache's folder.
module;
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

module cubist.dispatch;

import cubist.files;

namespace cubist {
namespace {

using detail::concat;

constexpr const char* built_in_json =
#include "shipped.inc"
    ;

std::atomic<u64> generation = 0;

std::string listed_paths() {
  const char* const paths = std::getenv("CUBIST_TABLES");
  return paths == nullptr ? "" : paths;
}

std::string path_for(const std::string& card) {
  std::string name;
  for (const char letter : card) {
    if (std::isalnum(static_cast<u8>(letter)) != 0) {
      name += letter;
    } else if (!name.ends_with('-')) {
      name += '-';
    }
  }
  const std::string folder = cache_folder();
  return folder.empty() ? "" : concat(folder, "/tables/", name, ".json");
}

DispatchTable load_or_warn(const std::string& path) {
  try {
    return DispatchTable::load(path);
  } catch (const InputError& error) {
    detail::warn_once(concat(error.what(), "; going on without it"));
    return {};
  }
}

/// Tables of which the later override the earlier.
using Layers = std::vector<const DispatchTable*>;

/// The entries of `kernel` on the cards that `takes`, filed under `card` and `any_candidates`.
std::shared_ptr<const DispatchTable> refiled(const Layers& layers, const std::string& kernel,
                                             const std::string& card,
                                             const std::function<bool(const std::string&)>& takes) {
  std::vector<TableEntry> entries;
  for (const DispatchTable* layer : layers) {
    const auto first = std::ssize(entries);
    std::ranges::copy_if(layer->entries(), std::back_inserter(entries),
                         [&](const TableEntry& entry) {
                           return entry.key.kernel == kernel && takes(entry.key.card);
                         });
    std::stable_partition(entries.begin() + first, entries.end(), [](const TableEntry& entry) {
      return entry.key.candidate_set != detail::any_candidates;
    });
    // Of two cards, the first by name wins. An H100's winners suit an H200, but not the reverse.
    std::ranges::stable_sort(entries.begin() + first, entries.end(), std::greater{},
                             [](const TableEntry& entry) { return entry.key.card; });
  }
  // The simulator's times say nothing of a GPU's, so its entries override none, from any layer.
  std::ranges::stable_partition(
      entries, [](const TableEntry& entry) { return entry.key.card.starts_with("simulator"); });
  const auto table = std::make_shared<DispatchTable>();
  for (TableEntry& entry : entries) {
    entry.key.card = card;
    entry.key.candidate_set = detail::any_candidates;
    table->add(std::move(entry));
  }
  return table;
}

/// What is known with one cache folder and one list of shipped tables.
struct Knowledge {
  DispatchTable built_in;
  DispatchTable listed;
  std::map<std::string, DispatchTable>
      tuned;  ///< by the file's path, or by the card if it has none

  /// What was made of those since the last change, by the card or the target, and the kernel.
  std::map<std::pair<std::string, std::string>, std::shared_ptr<const DispatchTable>> merged;

  DispatchTable& tuned_in(const std::string& path) {
    const auto [place, is_new] = tuned.try_emplace(path);
    if (is_new && ::access(path.c_str(), F_OK) == 0) {
      place->second = load_or_warn(path);
    }
    return place->second;
  }

  DispatchTable& tuned_for(const std::string& card) {
    const std::string path = path_for(card);
    return path.empty() ? tuned[card] : tuned_in(path);
  }

  /// Of every card of one architecture, as its files' names tell.
  DispatchTable tuned_for(const Target& target) {
    if (const std::string any_path = path_for(name_of(target)); !any_path.empty()) {
      const std::filesystem::path any{any_path};
      std::error_code absent;
      for (const auto& file : std::filesystem::directory_iterator(any.parent_path(), absent)) {
        const std::filesystem::path& path = file.path();
        if (path.extension() == ".json" &&
            path.stem().string().find(concat("-", any.stem().string(), "-")) != std::string::npos) {
          tuned_in(concat(cache_folder(), "/tables/", path.filename().string()));
        }
      }
    }
    DispatchTable all;
    for (const auto& [path, table] : tuned) {
      all.add(table);
    }
    return all;
  }
};

class Store {
 public:
  /// Never destroyed, since a user's static objects may launch from their destructors.
  static Store& instance() {
    static Store& store = *new Store;
    return store;
  }

  std::shared_ptr<const DispatchTable> table_for(const std::string& card) {
    const std::scoped_lock lock(mutex_);
    Knowledge& known = knowledge();
    auto& merged = known.merged[{card, ""}];
    if (merged == nullptr) {
      const auto all = std::make_shared<DispatchTable>();
      for (const DispatchTable* layer : layers(known, known.tuned_for(card))) {
        for (const TableEntry& entry : layer->entries()) {
          if (entry.key.card == card) {
            all->add(entry);
          }
        }
      }
      merged = all;
    }
    return merged;
  }

  std::shared_ptr<const DispatchTable> table_for(const std::string& kernel,
                                                 const std::string& card) {
    const std::scoped_lock lock(mutex_);
    Knowledge& known = knowledge();
    auto& merged = known.merged[{card, kernel}];
    if (merged == nullptr) {
      merged = refiled(layers(known, known.tuned_for(card)), kernel, card,
                       [&](const std::string& other) { return other == card; });
    }
    return merged;
  }

  std::shared_ptr<const DispatchTable> table_for(const std::string& kernel, const Target& target) {
    const std::string architecture = concat(", ", name_of(target), ", ");
    const std::scoped_lock lock(mutex_);
    Knowledge& known = knowledge();
    auto& merged = known.merged[{architecture, kernel}];
    if (merged == nullptr) {
      merged = refiled(
          layers(known, known.tuned_for(target)), kernel, "",
          [&](const std::string& card) { return card.find(architecture) != std::string::npos; });
    }
    return merged;
  }

  void use(const DispatchTable& table) {
    const std::scoped_lock lock(mutex_);
    used_.add(table);
    for (auto& [place, known] : knowledge_) {
      known.merged.clear();
    }
    ++generation;
  }

  void add(const TableEntry& entry) {
    const std::scoped_lock lock(mutex_);
    Knowledge& known = knowledge();
    known.tuned_for(entry.key.card).add(entry);
    known.merged.clear();
    ++generation;
  }

 private:
  [[nodiscard]] Layers layers(const Knowledge& known, const DispatchTable& tuned) const {
    return {&known.built_in, &known.listed, &used_, &tuned};
  }

  Knowledge& knowledge() {
    const std::string paths = listed_paths();
    const auto [place, is_new] = knowledge_.try_emplace({cache_folder(), paths});
    Knowledge& known = place->second;
    if (is_new) {
      known.built_in = DispatchTable::from_json(built_in_json);
      for (const auto listed : std::views::split(paths, ':')) {
        if (!listed.empty()) {
          known.listed.add(load_or_warn({listed.begin(), listed.end()}));
        }
      }
    }
    return known;
  }

  std::mutex mutex_;
  DispatchTable used_;
  std::map<std::pair<std::string, std::string>, Knowledge> knowledge_;
};

/// A name that no earlier damaged table has.
std::string aside_of(const std::string& path) {
  std::string aside = path + ".damaged";
  std::error_code ignored;
  for (int number = 2; std::filesystem::exists(std::filesystem::symlink_status(aside, ignored));
       ++number) {
    aside = concat(path, ".damaged.", number);
  }
  return aside;
}

/// It looks again under the lock, since another tuner may have begun a new file by now.
void set_aside_if_damaged(const std::string& path) {
  const detail::FileLock lock(path);
  try {
    if (::access(path.c_str(), F_OK) == 0) {
      DispatchTable::load(path);
    }
  } catch (const DamagedTable& error) {
    const std::string aside = aside_of(path);
    if (std::rename(path.c_str(), aside.c_str()) == 0) {
      detail::warn_once(concat(error.what(), "; it is now ", aside, ", and a new one is begun"));
    }
  }
}

void save(const std::string& path, const TableEntry& entry) {
  if (path.empty()) {
    throw InputError("there is no cache folder, since HOME is not set");
  }
  try {
    detail::prepare_folder_of(path);
  } catch (const InputError& error) {
    throw InputError(concat("cannot make the folder of ", path, ": ", error.what()));
  }
  DispatchTable addition;
  addition.add(entry);
  try {
    addition.merge_into(path);
  } catch (const DamagedTable&) {
    set_aside_if_damaged(path);
    addition.merge_into(path);
  }
}

}  // namespace

u64 detail::table_generation() {
  return generation;
}

std::shared_ptr<const DispatchTable> table_for(const Device& device) {
  return Store::instance().table_for(card_of(device));
}

std::shared_ptr<const DispatchTable> detail::operation_table(const std::string& kernel,
                                                             const Device& device) {
  return Store::instance().table_for(kernel, card_of(device));
}

std::shared_ptr<const DispatchTable> detail::operation_table(const std::string& kernel,
                                                             const Target& target) {
  return Store::instance().table_for(kernel, target);
}

void use_table(const DispatchTable& table) {
  Store::instance().use(table);
}

std::string table_path(const Device& device) {
  return path_for(card_of(device));
}

void adopt(const TableEntry& entry) {
  Store::instance().add(entry);
}

void remember(const TableEntry& entry) {
  adopt(entry);
  try {
    save(path_for(entry.key.card), entry);
  } catch (const InputError& error) {
    detail::warn_once(concat(error.what(), "; this tuning will last only as long as the process"));
  }
}

}  // namespace cubist
