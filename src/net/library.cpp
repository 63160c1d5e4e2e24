#include "net/library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <map>
#include <mutex>
#include <new>

#include "core/require.hpp"

namespace expertway::net {
namespace {

constexpr uint32_t kOldestApi = FI_VERSION(1, 11);

/// The psm providers take over SIGINT, SIGTERM and the crash signals as they load, even if they are never used.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers() {
    for (int number = 1; number < std::ssize(before_); ++number) sigaction(number, nullptr, &before_[number]);
  }
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;
  ~KeptSignalHandlers() {
    for (int number = 1; number < std::ssize(before_); ++number) {
      struct sigaction now{};
      sigaction(number, nullptr, &now);
      if (now.sa_handler != before_[number].sa_handler) sigaction(number, &before_[number], nullptr);
    }
  }

 private:
  std::array<struct sigaction, SIGSYS + 1> before_{};
};

Library open_library(const std::string& path) {
  const KeptSignalHandlers kept;
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    raise(ErrorCode::kSystem,
          "ranks on different nodes need libfabric, and '{}' could not be loaded: {}. Install it, or set "
          "EXPERTWAY_LIBFABRIC to its path",
          path, dlerror());
  }
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr) raise(ErrorCode::kSystem, "'{}' is not libfabric: it has no {}", path, name);
  };
  Library library;
  decltype(&fi_version) version = nullptr;
  find(version, "fi_version");
  find(library.getinfo, "fi_getinfo");
  find(library.dupinfo, "fi_dupinfo");
  find(library.freeinfo, "fi_freeinfo");
  find(library.fabric, "fi_fabric");
  find(library.strerror, "fi_strerror");
  if (version() < kOldestApi) {
    raise(ErrorCode::kSystem, "'{}' is libfabric {}.{}; {}.{} or newer is needed", path, FI_MAJOR(version()),
          FI_MINOR(version()), FI_MAJOR(kOldestApi), FI_MINOR(kOldestApi));
  }
  library.api = std::min(version(), kDmabufApi);

  // The first query loads the providers that are libraries of their own.
  fi_info* providers = nullptr;
  if (library.getinfo(library.api, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &providers) == 0) {
    library.freeinfo(providers);
  }
  return library;
}

}  // namespace

Info Library::copy(const fi_info* info) const {
  fi_info* made = dupinfo(info);
  if (made == nullptr) throw std::bad_alloc();
  return {made, freeinfo};
}

void Library::check(int64_t result, std::string_view action) const {
  if (result < 0) raise(ErrorCode::kSystem, "libfabric could not {}: {}", action, strerror(static_cast<int>(-result)));
}

const Library& load_library(const std::string& path) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::string, Library>;  // A proxy may outlive the static objects.
  const std::scoped_lock lock(mutex);
  const auto found = loaded.find(path);
  return found != loaded.end() ? found->second : loaded.emplace(path, open_library(path)).first->second;
}

}  // namespace expertway::net
