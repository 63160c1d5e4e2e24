// One thread's use of one NIC: a libfabric endpoint with its own domain, queue and registrations.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "net/gpu.hpp"
#include "net/message.hpp"
#include "net/provider.hpp"

namespace expertway::net {

/// What a peer needs to reach an endpoint and its region.
struct Card {
  std::array<std::byte, 128> address{};
  uint64_t key = 0;
  uint64_t base = 0;  // What the provider calls the region's first byte.
};

struct Target {
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  uint64_t key = 0;
  uint64_t base = 0;
};

struct Completion {
  uint64_t request;
  int error;  // Zero, or libfabric's positive code.
};

struct Events {
  std::vector<Completion> completions;
  std::vector<Message> messages;
};

class Endpoint {
 public:
  /// `gpu` is null if the region is host memory.
  Endpoint(const Provider& provider, Info info, std::span<std::byte> region, const Gpu* gpu);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  [[nodiscard]] Card card() const;
  Target add_peer(const Card& card);

  /// How many requests may be in flight. Some providers do not notice an overrun of their queues.
  [[nodiscard]] int depth() const { return depth_; }
  [[nodiscard]] bool has_room() const { return !free_.empty(); }
  [[nodiscard]] size_t largest_write() const { return info_->ep_attr->max_msg_size; }

  // These need room. They return zero, or libfabric's positive code; `FI_EAGAIN` asks for another try after a `poll`.
  /// It completes once the bytes have been delivered.
  int write(const Target& target, uint64_t from, uint64_t to, uint64_t bytes, uint64_t request);
  /// It completes once it will arrive without more help from this endpoint. Only a signal may then still be on its way.
  int send(const Target& target, const Message& message, uint64_t request);

  /// Lets the provider work, and appends what has happened.
  void poll(Events& events);
  /// It becomes readable when `poll` has something to do. Not every provider has one.
  [[nodiscard]] std::optional<int> wait_descriptor() const { return wait_descriptor_; }
  /// To be asked last before waiting for the descriptor.
  bool may_wait();

 private:
  struct Close {
    template <class Object>
    void operator()(Object* object) const {
      fi_close(&object->fid);
    }
  };
  template <class Object>
  using Owned = std::unique_ptr<Object, Close>;

  /// One request or one posted receive. Its address is the context that the provider gives back.
  struct Slot {
    fi_context2 scratch;  // The provider's.
    uint64_t request;
    Message message;
  };

  template <class Object, class Open>
  Owned<Object> open(std::string_view what, Open&& call);
  void open_queue(const Provider& provider);
  Owned<fid_mr> register_memory(std::span<std::byte> memory, uint64_t access, const Gpu* gpu);
  [[nodiscard]] bool needs(int mr_mode) const { return (info_->domain_attr->mr_mode & mr_mode) != 0; }
  template <class Post>
  int submit(uint64_t request, Post&& post);
  void complete(void* context, size_t bytes, int error, Events& events);
  void post_receives();

  const Library& library_;
  Info info_;
  std::span<std::byte> region_;
  uint64_t signal_completion_;
  int depth_;
  std::vector<Slot> slots_;  // `depth_` for requests, then those for receives.
  std::vector<Slot*> free_;
  std::vector<Slot*> unposted_;
  std::optional<int> wait_descriptor_;
  void* slots_descriptor_ = nullptr;

  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_wait> wait_set_;
  Owned<fid_cq> queue_;
  Owned<fid_av> addresses_;
  Owned<fid_ep> endpoint_;
  Owned<fid_mr> region_registration_;
  Owned<fid_mr> slots_registration_;
};

}  // namespace expertway::net
