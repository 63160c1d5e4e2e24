#include <fcntl.h>

#include <list>

#include "domain.hpp"
#include "endpoint.hpp"
#include "mock_fabric.hpp"

namespace mock_fabric {
namespace {

// FI_MR_DMABUF and `fi_mr_dmabuf`, which headers before 1.20 lack.
constexpr uint64_t kDmabufFlag = uint64_t{1} << 40U;
struct Dmabuf {
  int descriptor;
  uint64_t offset;
  size_t bytes;
  std::byte* base;
};

std::span<std::byte> memory_of(const fi_mr_attr& attributes, uint64_t flags) {
  rule(attributes.iov_count == 1 && attributes.offset == 0, "a region must be one range, with an offset of zero");
  if (!has_all(flags, kDmabufFlag)) {
    return {static_cast<std::byte*>(attributes.mr_iov->iov_base), attributes.mr_iov->iov_len};
  }
  const auto& dmabuf = *reinterpret_cast<const Dmabuf*>(attributes.mr_iov);
  rule(fcntl(dmabuf.descriptor, F_GETFD) >= 0, "the dma-buf descriptor {} is not open", dmabuf.descriptor);
  return {dmabuf.base + dmabuf.offset, dmabuf.bytes};
}

struct HiddenWrite {
  const Region* region;
  std::byte* to;
  std::vector<std::byte> bytes;
};

std::mutex hidden_mutex;
std::list<HiddenWrite> hidden_writes;  // Oldest first.

}  // namespace

Region::Region(Domain& owner, const fi_mr_attr& attributes, uint64_t flags)
    : DomainObject(owner, attributes.context),
      memory_(memory_of(attributes, flags)),
      access_(attributes.access),
      on_gpu_(attributes.iface != FI_HMEM_SYSTEM),
      key_(attributes.requested_key) {
  rule(!memory_.empty(), "a region is empty");
  rule(!on_gpu_ || has_all(owner.caps, FI_HMEM), "GPU memory was registered in a domain without FI_HMEM");
  // Not from the seed, or one rank's key would fit another's region.
  if (owner.demands(FI_MR_PROV_KEY)) key_ = expertway::random_name() >> (64 - 8 * kKeyBytes);
  rule(key_ >> (8 * kKeyBytes) == 0, "the key {:#x} is longer than {} bytes", key_, kKeyBytes);
  rule(owner.regions.emplace(key_, this).second, "the key {:#x} is in use", key_);
  key = owner.demands(FI_MR_ENDPOINT) ? FI_KEY_NOTAVAIL : key_;
  mem_desc = this;
}

Region::~Region() {
  domain->regions.erase(key_);
  const std::scoped_lock lock(hidden_mutex);
  hidden_writes.remove_if([&](const HiddenWrite& write) { return write.region == this; });
}

int Region::bind(fid_t endpoint, uint64_t /*flags*/) {
  rule(domain->demands(FI_MR_ENDPOINT), "a region was bound without FI_MR_ENDPOINT");
  rule(Endpoint::of(endpoint).enabled(), "a region was bound to an endpoint that is not enabled");
  endpoint_.set(Endpoint::of(endpoint));
  return 0;
}

int Region::control(int command, void* /*argument*/) {
  rule(command == FI_ENABLE && endpoint_.get() != nullptr, "a region was enabled before it was bound");
  key = key_;
  return 0;
}

bool Region::allows(const Endpoint& endpoint, uint64_t access) const {
  return has_all(access_, access) && key == key_ && (endpoint_.get() == nullptr || endpoint_.get() == &endpoint);
}

std::byte* Region::find(uint64_t address, size_t bytes) const {
  const uint64_t offset =
      address - (domain->demands(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(memory_.data()) : 0);
  return offset <= memory_.size() && bytes <= memory_.size() - offset ? memory_.data() + offset : nullptr;
}

bool Region::holds(const void* data, size_t bytes) const {
  const auto* begin = static_cast<const std::byte*>(data);
  return memory_.data() <= begin && begin + bytes <= memory_.data() + memory_.size();
}

void Region::write(std::byte* to, std::span<const std::byte> bytes) {
  if (on_gpu_ && domain->provider.gpu == GpuMemory::kFlush) {
    const std::scoped_lock lock(hidden_mutex);
    hidden_writes.push_back({this, to, {bytes.begin(), bytes.end()}});
  } else {
    std::ranges::copy(bytes, to);
  }
}

}  // namespace mock_fabric

void mock_fabric_flush(const void* begin, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(begin);
  const std::scoped_lock lock(mock_fabric::hidden_mutex);
  mock_fabric::hidden_writes.remove_if([&](const mock_fabric::HiddenWrite& write) {
    const bool inside = first <= write.to && write.to < first + bytes;
    if (inside) std::ranges::copy(write.bytes, write.to);
    return inside;
  });
}
