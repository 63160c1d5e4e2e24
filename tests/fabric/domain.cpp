#include "domain.hpp"

#include <cstring>

#include "endpoint.hpp"

namespace mock_fabric {
namespace {

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** opened, void* context) {
  *opened = new Domain(Fabric::of(fabric), *info, context);
  return 0;
}

int try_wait(fid_fabric* /*fabric*/, fid** queues, int count) {
  for (fid* queue : std::span(queues, count)) {
    if (const int result = kMethod<&CompletionQueue::try_wait>(queue); result != 0) return result;
  }
  return 0;
}

template <class T, class Attributes, class Handle>
int open(fid_domain* domain, Attributes* attributes, Handle** opened, void* context) {
  const auto lock = Domain::of(domain).lock();
  *opened = new T(Domain::of(domain), *attributes, context);
  return 0;
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** opened, void* context) {
  if (attributes->wait_obj == FI_WAIT_FD && !Domain::of(domain).provider.has_wait_descriptor) return -FI_ENOSYS;
  return open<CompletionQueue>(domain, attributes, opened, context);
}

int register_memory(fid* handle, const fi_mr_attr* attributes, uint64_t flags, fid_mr** region) {
  Domain& domain = Domain::of(handle);
  const auto lock = domain.lock();
  if (attributes->iface != FI_HMEM_SYSTEM && domain.provider.gpu == GpuMemory::kNone) return -FI_ENOSYS;
  *region = new Region(domain, *attributes, flags);
  return 0;
}

int register_range(fid* domain, const void* data, size_t bytes, uint64_t access, uint64_t offset, uint64_t key,
                   uint64_t flags, fid_mr** region, void* context) {
  const iovec range{const_cast<void*>(data), bytes};
  const fi_mr_attr attributes{&range, 1, access, offset, key, context};
  return register_memory(domain, &attributes, flags, region);
}

int open_fabric(fi_fabric_attr* attributes, fid_fabric** opened, void* context) {
  for (const Provider& provider : read_providers()) {
    if (provider.fabric != attributes->name) continue;
    *opened = new Fabric(provider, context);
    return 0;
  }
  return -FI_ENODATA;
}

}  // namespace

Fabric::Fabric(const Provider& chosen, void* context) : Object(context), provider(chosen) {
  static fi_ops_fabric operations{.size = sizeof(fi_ops_fabric),
                                  .domain = kChecked<open_domain>,
                                  .passive_ep = unsupported,
                                  .eq_open = unsupported,
                                  .wait_open = unsupported,
                                  .trywait = try_wait};
  ops = &operations;
}

Domain::Domain(Fabric& fabric, const fi_info& info, void* context)
    : Object(context),
      provider(fabric.provider),
      caps(info.caps),
      random(provider.seed + std::hash<std::string_view>()(info.domain_attr->name)),
      fabric_(fabric),
      mr_mode_(info.domain_attr->mr_mode | provider.mr_mode),
      one_thread_at_a_time_(info.domain_attr->threading == FI_THREAD_DOMAIN) {
  static fi_ops_domain operations{.size = sizeof(fi_ops_domain),
                                  .av_open = kChecked<open<AddressVector, fi_av_attr, fid_av>>,
                                  .cq_open = kChecked<open_queue>,
                                  .endpoint = kChecked<open<Endpoint, fi_info, fid_ep>>,
                                  .scalable_ep = unsupported,
                                  .cntr_open = unsupported};
  static fi_ops_mr memory_operations{.size = sizeof(fi_ops_mr),
                                     .reg = kChecked<register_range>,
                                     .regv = unsupported,
                                     .regattr = kChecked<register_memory>};
  ops = &operations;
  mr = &memory_operations;
}

std::unique_lock<std::mutex> Domain::lock() {
  if (!one_thread_at_a_time_) return std::unique_lock(mutex_);
  std::unique_lock held(mutex_, std::try_to_lock);
  rule(held.owns_lock(), "two threads are in one domain, which has FI_THREAD_DOMAIN");
  return held;
}

AddressVector::AddressVector(Domain& owner, const fi_av_attr& attributes, void* context)
    : DomainObject(owner, context), first_(attributes.type == FI_AV_TABLE ? 0 : 0x5eed'0000'0000) {
  static fi_ops_av operations{.size = sizeof(fi_ops_av),
                              .insert = kMethod<&AddressVector::insert>,
                              .insertsvc = unsupported,
                              .insertsym = unsupported,
                              .remove = unsupported,
                              .lookup = unsupported};
  ops = &operations;
}

uint64_t AddressVector::name_of(fi_addr_t address) const {
  rule(address - first_ < names_.size(), "address {:#x} has not been inserted", address);
  return names_[address - first_];
}

int AddressVector::insert(const void* addresses, size_t count, fi_addr_t* inserted, uint64_t /*flags*/,
                          void* /*context*/) {
  const size_t bytes = domain->provider.address_bytes;
  for (size_t index = 0; index < count; ++index) {
    const std::span address(static_cast<const std::byte*>(addresses) + index * bytes, bytes);
    uint64_t name = 0;
    std::memcpy(&name, address.data(), sizeof(name));
    rule(name != 0 && std::ranges::equal(address, address_of(name, bytes)), "{:#x} is no endpoint's address", name);
    if (inserted != nullptr) inserted[index] = first_ + names_.size();
    names_.push_back(name);
  }
  return static_cast<int>(count);
}

}  // namespace mock_fabric

int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  return mock_fabric::kChecked<mock_fabric::open_fabric>(attr, fabric, context);
}
