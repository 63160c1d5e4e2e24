// The windows are parts of one anonymous file, which the kernel frees with its last mapping.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <map>
#include <mutex>
#include <string>

#include "core/collective.hpp"
#include "core/portable.hpp"
#include "memory/descriptors.hpp"
#include "memory/node.hpp"
#include "memory/windows.hpp"

namespace expertway {
namespace {

// An anonymous file has no size limit: reserving too much of it would wake the out-of-memory killer, not fail.
void require_available(size_t bytes, int ranks) {
  std::ifstream report("/proc/meminfo");
  std::string field;
  for (size_t kib = 0; report >> field >> kib; report.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (field == "MemAvailable:" && bytes > kib * 1024 / ranks) {
      raise(ErrorCode::kSystem, "out of host memory: {} windows need {} bytes each, and {} are free", ranks, bytes,
            kib * 1024);
    }
  }
}

// Ranks that are threads of one process share a mapping, because ThreadSanitizer tells memory apart by address.
std::shared_ptr<void> map_once(uint64_t name, const Descriptor& file, size_t bytes) {
  static std::mutex mutex;
  static std::map<uint64_t, std::weak_ptr<void>> mappings;
  const std::scoped_lock lock(mutex);
  std::erase_if(mappings, [](const auto& entry) { return entry.second.expired(); });
  if (auto existing = mappings[name].lock()) return existing;

  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0);
  if (base == MAP_FAILED) check_system(-1, fmt::format("map {} bytes of shared memory", bytes));
  std::shared_ptr<void> mapping(base, [bytes](void* address) { munmap(address, bytes); });
  mappings[name] = mapping;
  return mapping;
}

}  // namespace

Windows map_host_windows(const Group& group, size_t bytes) {
  require_one_node(gather_places(group), /*fabric=*/false);
  const size_t stride = round_up<size_t>(std::ranges::max(gather(group, bytes)), sysconf(_SC_PAGESIZE));
  const size_t total = stride * group.size;

  Descriptor created;
  uint64_t name = 0;
  together(group, [&] {
    if (group.rank != 0) return;
    require_available(stride, group.size);
    name = random_name();
    created = Descriptor(check_system(memfd_create("expertway", MFD_CLOEXEC), "create shared memory"));
    check_system(ftruncate(created.number(), static_cast<off_t>(total)), "size shared memory");
  });
  name = gather(group, name)[0];
  const std::vector<Descriptor> files = gather_descriptors(group, std::move(created));

  std::shared_ptr<void> mapping;
  together(group, [&] {
    // Reserved pages cannot raise SIGBUS later. Each rank reserves its own, which puts them on its NUMA node.
    const auto length = static_cast<off_t>(stride);
    check_system(TEMP_FAILURE_RETRY(fallocate(files.at(0).number(), 0, group.rank * length, length)),
                 fmt::format("reserve {} bytes of shared memory", stride));
    mapping = map_once(name, files.at(0), total);
  });
  return {static_cast<std::byte*>(mapping.get()), stride, mapping};
}

}  // namespace expertway
