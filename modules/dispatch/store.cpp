// The tables of this process, and their files in the cache's folder.
module;
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>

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

/// What one card knows, with one cache folder.
struct Knowledge {
  DispatchTable shipped;
  DispatchTable tuned;
  std::shared_ptr<const DispatchTable> all;  ///< null after a change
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
    Knowledge& known = knowledge_of(card);
    if (known.all == nullptr) {
      const auto all = std::make_shared<DispatchTable>();
      for (const DispatchTable* layer : {&known.shipped, &used_, &known.tuned}) {
        for (const TableEntry& entry : layer->entries()) {
          if (entry.key.card == card) {
            all->add(entry);
          }
        }
      }
      known.all = all;
    }
    return known.all;
  }

  void use(const DispatchTable& table) {
    const std::scoped_lock lock(mutex_);
    used_.add(table);
    for (auto& [place, known] : knowledge_) {
      known.all = nullptr;
    }
    ++generation;
  }

  void add(const TableEntry& entry) {
    const std::scoped_lock lock(mutex_);
    Knowledge& known = knowledge_of(entry.key.card);
    known.tuned.add(entry);
    known.all = nullptr;
    ++generation;
  }

 private:
  Knowledge& knowledge_of(const std::string& card) {
    const std::string path = path_for(card);
    const std::string paths = listed_paths();
    const auto [place, is_new] = knowledge_.try_emplace({card, path, paths});
    Knowledge& known = place->second;
    if (is_new) {
      known.shipped = DispatchTable::from_json(built_in_json);
      for (const auto listed : std::views::split(paths, ':')) {
        if (!listed.empty()) {
          known.shipped.add(load_or_warn({listed.begin(), listed.end()}));
        }
      }
      if (::access(path.c_str(), F_OK) == 0) {
        known.tuned = load_or_warn(path);
      }
    }
    return known;
  }

  std::mutex mutex_;
  DispatchTable used_;
  std::map<std::tuple<std::string, std::string, std::string>, Knowledge> knowledge_;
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
