// libfabric, loaded at run time so that a site's own build is used.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace expertway::net {

using Info = std::shared_ptr<fi_info>;

/// The exported functions. The rest of the interface is inline, and calls through the objects that these return.
struct Library {
  uint32_t api = 0;  // The version of the interface that is asked for.
  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_dupinfo) dupinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  decltype(&fi_strerror) strerror = nullptr;

  /// Of one entry of a list. Null gives empty hints.
  [[nodiscard]] Info copy(const fi_info* info) const;
  /// Throws if `result` is one of libfabric's negative error codes.
  void check(int64_t result, std::string_view action) const;
};

/// The first version that registers dma-bufs. Nothing newer is used.
inline constexpr uint32_t kDmabufApi = FI_VERSION(1, 20);

/// It stays loaded, since providers leave threads and exit handlers behind.
const Library& load_library(const std::string& path);

}  // namespace expertway::net
