#include "net/endpoint.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <utility>

#include "core/require.hpp"
#include "memory/system.hpp"

namespace expertway::net {
namespace {

constexpr size_t kMostRequests = 1024;
constexpr size_t kMostReceives = 512;
constexpr int kBatch = 64;

/// A library that is newer than the headers reads and writes the fields that have been appended since.
template <class Record>
struct WithRoom {
  Record record{};
  std::array<uint64_t, 8> appended{};
};

// FI_MR_DMABUF and fi_mr_dmabuf, which headers before 1.20 lack.
constexpr uint64_t kDmabufFlag = uint64_t{1} << 40U;
struct Dmabuf {
  int descriptor;
  uint64_t offset;
  size_t bytes;
  void* base;
};

uint64_t random_key(size_t bytes) {
  const size_t bits = std::min<size_t>(8 * bytes, 63);  // All ones means "no key".
  return random_name() & ((uint64_t{1} << bits) - 1);
}

}  // namespace

template <class Object, class Open>
Endpoint::Owned<Object> Endpoint::open(std::string_view what, Open&& call) {
  Object* object = nullptr;
  library_.check(call(&object), fmt::format("{} on {}", what, info_->domain_attr->name));
  return Owned<Object>(object);
}

Endpoint::Endpoint(const Provider& provider, Info info, std::span<std::byte> region, const Gpu* gpu)
    : library_(*provider.library),
      info_(std::move(info)),
      region_(region),
      // A socket would spend a message of its own on confirming each signal.
      signal_completion_(provider.sockets ? FI_INJECT_COMPLETE : FI_TRANSMIT_COMPLETE),
      depth_(static_cast<int>(std::clamp<size_t>(info_->tx_attr->size, 1, kMostRequests))),
      slots_(depth_ + std::clamp<size_t>(info_->rx_attr->size, 1, kMostReceives)) {
  if (largest_write() < sizeof(Message)) {
    raise(ErrorCode::kSystem, "{} carries at most {} bytes at once", info_->domain_attr->name, largest_write());
  }
  for (int index = 0; index < std::ssize(slots_); ++index)
    (index < depth_ ? free_ : unposted_).push_back(&slots_[index]);

  fabric_ =
      open<fid_fabric>("open the fabric", [&](auto out) { return library_.fabric(info_->fabric_attr, out, nullptr); });
  domain_ =
      open<fid_domain>("open a domain", [&](auto out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  open_queue(provider);
  fi_av_attr table{};
  table.type = info_->domain_attr->av_type;
  addresses_ =
      open<fid_av>("make an address table", [&](auto out) { return fi_av_open(domain_.get(), &table, out, nullptr); });
  endpoint_ =
      open<fid_ep>("open an endpoint", [&](auto out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
  library_.check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a completion queue");
  library_.check(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "bind an address table");
  if (gpu != nullptr) {
    // The provider's own copies could wait for the kernel that waits for them. Most never make any, and lack the
    // option.
    const int direct = FI_HMEM_P2P_REQUIRED;
    const int result = fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &direct, sizeof(direct));
    if (result == -FI_EOPNOTSUPP) library_.check(result, "reach GPU memory without copying it");
  }
  library_.check(fi_enable(endpoint_.get()), fmt::format("enable an endpoint on {}", info_->domain_attr->name));

  region_registration_ = register_memory(region, FI_WRITE | FI_REMOTE_WRITE, gpu);
  if (needs(FI_MR_LOCAL)) {
    slots_registration_ = register_memory(std::as_writable_bytes(std::span(slots_)), FI_SEND | FI_RECV, nullptr);
    slots_descriptor_ = fi_mr_desc(slots_registration_.get());
  }
  post_receives();
}

Endpoint::~Endpoint() {
  // Requests in flight use the registrations, so these go last, unless they belong to the endpoint.
  if (!needs(FI_MR_ENDPOINT)) endpoint_.reset();
}

void Endpoint::open_queue(const Provider& provider) {
  // Before 1.19 the rewritten tcp provider's `fi_trywait` does nothing, so a queue's descriptor stays readable for
  // good.
  if (library_.api < FI_VERSION(1, 19) && (provider.name == "net" || provider.name == "tcp")) {
    fi_wait_attr kind{FI_WAIT_FD, 0};
    wait_set_ =
        open<fid_wait>("open a wait set", [&](auto out) { return fabric_->ops->wait_open(fabric_.get(), &kind, out); });
  }
  queue_ = open<fid_cq>("open a completion queue", [&](fid_cq** out) {
    fi_cq_attr attributes{};
    attributes.size = slots_.size();
    attributes.format = FI_CQ_FORMAT_MSG;
    attributes.wait_obj = wait_set_ ? FI_WAIT_SET : FI_WAIT_FD;
    attributes.wait_set = wait_set_.get();
    if (fi_cq_open(domain_.get(), &attributes, out, nullptr) == 0) {
      if (int descriptor = -1; fi_control(&(*out)->fid, FI_GETWAIT, &descriptor) == 0) wait_descriptor_ = descriptor;
      return 0;
    }
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(domain_.get(), &attributes, out, nullptr);
  });
}

Endpoint::Owned<fid_mr> Endpoint::register_memory(std::span<std::byte> memory, uint64_t access, const Gpu* gpu) {
  const iovec range{memory.data(), memory.size()};
  WithRoom<fi_mr_attr> padded;
  fi_mr_attr& attributes = padded.record;
  attributes.iov_count = 1;
  attributes.access = access;
  if (!needs(FI_MR_PROV_KEY)) attributes.requested_key = random_key(info_->domain_attr->mr_key_size);
  if (gpu != nullptr) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = gpu->ordinal();
  }
  const std::string action = fmt::format("register {} bytes of {} memory", memory.size(), gpu ? "GPU" : "host");
  Owned<fid_mr> registration = open<fid_mr>(action, [&](fid_mr** out) {
    // A dma-buf needs no kernel module for peer memory, but not every provider and kernel takes one.
    if (gpu != nullptr && library_.api >= kDmabufApi) {
      if (const Descriptor exported{gpu->export_dmabuf(memory.data(), memory.size()).value_or(-1)}) {
        const Dmabuf dmabuf{exported.number(), 0, memory.size(), memory.data()};
        attributes.mr_iov = reinterpret_cast<const iovec*>(&dmabuf);  // The two share a union.
        if (fi_mr_regattr(domain_.get(), &attributes, kDmabufFlag, out) == 0) return 0;
      }
    }
    attributes.mr_iov = &range;
    return fi_mr_regattr(domain_.get(), &attributes, 0, out);
  });
  if (needs(FI_MR_ENDPOINT)) {
    library_.check(fi_mr_bind(registration.get(), &endpoint_->fid, 0), "bind memory to an endpoint");
    library_.check(fi_mr_enable(registration.get()), "enable registered memory");
  }
  return registration;
}

Card Endpoint::card() const {
  Card card;
  size_t bytes = card.address.size();
  library_.check(fi_getname(&endpoint_->fid, card.address.data(), &bytes), "tell an endpoint's address");
  card.key = fi_mr_key(region_registration_.get());
  card.base = needs(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(region_.data()) : 0;
  return card;
}

Target Endpoint::add_peer(const Card& card) {
  Target target{.key = card.key, .base = card.base};
  const int added = fi_av_insert(addresses_.get(), card.address.data(), 1, &target.address, 0, nullptr);
  library_.check(added == 0 ? -FI_EADDRNOTAVAIL : added, "take a peer's address");
  return target;
}

template <class Post>
int Endpoint::submit(uint64_t request, Post&& post) {
  Slot& slot = *free_.back();
  slot.request = request;
  const ssize_t result = post(slot);
  if (result == 0) free_.pop_back();
  return static_cast<int>(-result);
}

int Endpoint::write(const Target& target, uint64_t from, uint64_t to, uint64_t bytes, uint64_t request) {
  return submit(request, [&](Slot& slot) {
    const iovec source{region_.data() + from, bytes};
    const fi_rma_iov destination{target.base + to, bytes, target.key};
    void* descriptor = fi_mr_desc(region_registration_.get());
    const fi_msg_rma operation{&source, &descriptor, 1, target.address, &destination, 1, &slot, 0};
    return fi_writemsg(endpoint_.get(), &operation, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  });
}

int Endpoint::send(const Target& target, const Message& message, uint64_t request) {
  return submit(request, [&](Slot& slot) {
    slot.message = message;
    const iovec source{&slot.message, sizeof(Message)};
    const fi_msg operation{&source, &slots_descriptor_, 1, target.address, &slot, 0};
    const uint64_t completion = message.kind == Kind::kSignal ? signal_completion_ : FI_TRANSMIT_COMPLETE;
    return fi_sendmsg(endpoint_.get(), &operation, FI_COMPLETION | completion);
  });
}

void Endpoint::post_receives() {
  for (; !unposted_.empty(); unposted_.pop_back()) {
    Slot* slot = unposted_.back();
    const ssize_t result =
        fi_recv(endpoint_.get(), &slot->message, sizeof(Message), slots_descriptor_, FI_ADDR_UNSPEC, slot);
    if (result == -FI_EAGAIN) return;
    library_.check(result, "post a receive");
  }
}

void Endpoint::poll(Events& events) {
  std::array<fi_cq_msg_entry, kBatch> entries;
  const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
  if (count == -FI_EAVAIL) {
    WithRoom<fi_cq_err_entry> failure;
    if (fi_cq_readerr(queue_.get(), &failure.record, 0) > 0) {
      complete(failure.record.op_context, 0, failure.record.err == 0 ? FI_EOTHER : std::abs(failure.record.err),
               events);
    }
  } else if (count != -FI_EAGAIN) {
    library_.check(count, "read a completion queue");
    for (const fi_cq_msg_entry& entry : std::span(entries).first(count))
      complete(entry.op_context, entry.len, 0, events);
  }
  post_receives();
}

void Endpoint::complete(void* context, size_t bytes, int error, Events& events) {
  // Providers also report failures of their own traffic. A request that these harm fails too, or times out.
  const size_t index =
      (reinterpret_cast<uintptr_t>(context) - reinterpret_cast<uintptr_t>(slots_.data())) / sizeof(Slot);
  if (index >= slots_.size()) return;
  Slot& slot = slots_[index];
  if (std::cmp_less(index, depth_)) {
    events.completions.push_back({slot.request, error});
    free_.push_back(&slot);
  } else {
    if (bytes == sizeof(Message)) events.messages.push_back(slot.message);
    unposted_.push_back(&slot);
  }
}

bool Endpoint::may_wait() {
  if (!wait_descriptor_) return true;
  if (wait_set_) return wait_set_->ops->wait(wait_set_.get(), 0) != 0;
  fid* queue = &queue_->fid;
  const int result = fi_trywait(fabric_.get(), &queue, 1);
  if (result != 0 && result != -FI_EAGAIN) wait_descriptor_.reset();
  return result == 0;
}

}  // namespace expertway::net
