// A reliable endpoint without connections, as its caller sees it. endpoint.cpp has the calls and their rules;
// progress.cpp moves the bytes.
#pragma once

#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <deque>
#include <list>
#include <map>
#include <vector>

#include "domain.hpp"
#include "lane.hpp"
#include "sockets.hpp"

namespace mock_fabric {

std::vector<std::byte> address_of(uint64_t name, size_t bytes);

class Endpoint : public DomainObject<Endpoint, fid_ep, FI_CLASS_EP> {
 public:
  static constexpr auto kWhat = "an endpoint";
  Endpoint(Domain& owner, const fi_info& info, void* context);
  ~Endpoint() override;

  int bind(fid_t other, uint64_t flags) override;
  int control(int command, void* argument) override;
  [[nodiscard]] bool enabled() const { return static_cast<bool>(listener_); }

  void progress();
  /// Ready to read when a packet has come.
  [[nodiscard]] int descriptor() const { return events_.number(); }
  [[nodiscard]] Time next_due() const;

 private:
  /// Not one of libfabric's flags: the call is `fi_inject`, which has no context, descriptor or completion.
  static constexpr uint64_t kBare = uint64_t{1} << 63U;

  struct Ack {
    uint64_t operation;
    int64_t error;
  };

  /// Pieces go one way and acknowledgements the other, so two endpoints that write to each other have two links.
  struct Link {
    Descriptor socket;  // None once it has broken.
    Lane lane;
    bool outgoing;
    std::vector<Ack> acks;  // Not yet sent.
    bool refused = false;   // A write has failed, so nothing that is ordered after it may land.
  };

  struct Operation {
    fi_cq_err_entry completion;
    bool reported;  // Even if it succeeds.
    bool lends_context;
    const Link* link = nullptr;
    size_t unacknowledged = 0;
  };

  struct Side {
    Use<CompletionQueue> queue;
    uint64_t default_flags = 0;
    bool selective = false;
  };

  int get_name(void* address, size_t* bytes);
  ssize_t receive(void* data, size_t bytes, void* descriptor, fi_addr_t from, void* context);
  ssize_t receive_message(const fi_msg* message, uint64_t flags);
  ssize_t send(const void* data, size_t bytes, void* descriptor, fi_addr_t to, void* context);
  ssize_t send_message(const fi_msg* message, uint64_t flags);
  ssize_t inject(const void* data, size_t bytes, fi_addr_t to);
  ssize_t write(const void* data, size_t bytes, void* descriptor, fi_addr_t to, uint64_t address, uint64_t key,
                void* context);
  ssize_t write_message(const fi_msg_rma* message, uint64_t flags);

  ssize_t post(const fi_msg& message, const fi_rma_iov* target, uint64_t flags);
  std::span<std::byte> check_buffer(const fi_msg& message, uint64_t access, uint64_t flags) const;
  Operation begin(const Side& side, void* context, uint64_t kind, uint64_t flags) const;
  void complete(const Side& side, const Operation& operation) const;

  Link& add_link(Descriptor socket, bool outgoing);
  void cut(Link& link, const Header& header, std::span<const std::byte> bytes, bool copy);
  void read_packets(Link& link);
  void arrive(Link& link, std::span<const std::byte> packet);
  void land(Piece& piece);
  [[nodiscard]] Region* target_of(const Piece& piece) const;
  void acknowledge(const Ack& ack);
  void fail_operations(const Link& link);
  void match_messages();

  const uint64_t name_ = expertway::random_name();
  const uint64_t caps_;
  const uint64_t orders_;
  const size_t context_bytes_;  // Of the caller's, which belong to the provider while an operation lasts.
  const size_t most_operations_;
  const size_t most_receives_;
  Use<AddressVector> addresses_;
  Side transmit_;
  Side receive_;

  Descriptor events_ = make_event_set();
  Descriptor listener_;
  std::list<Link> links_;
  std::map<uint64_t, Link*> link_to_;  // By the target's name.
  std::vector<std::byte> packet_;
  uint64_t operations_begun_ = 0;
  std::map<uint64_t, Operation> operations_;
  std::deque<Operation> receives_;
  std::deque<std::vector<std::byte>> messages_;  // That have landed and have no receive yet.
};

}  // namespace mock_fabric
