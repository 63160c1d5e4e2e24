#include "endpoint.hpp"

#include <rdma/fi_cm.h>

#include <cstring>
#include <ranges>

namespace mock_fabric {
namespace {

constexpr std::byte kScribble{0xA5};

size_t context_bytes(uint64_t mode) {
  if (has_all(mode, FI_CONTEXT2)) return sizeof(fi_context2);
  return has_all(mode, FI_CONTEXT) ? sizeof(fi_context) : 0;
}

int no_such_option(fid_t /*endpoint*/, int /*level*/, int /*name*/, auto /*value*/, auto /*bytes*/) {
  return -FI_ENOPROTOOPT;
}

}  // namespace

std::vector<std::byte> address_of(uint64_t name, size_t bytes) {
  std::vector<std::byte> address(bytes);
  for (size_t at = 0; at < bytes; at += sizeof(name)) std::memcpy(&address[at], &name, sizeof(name));
  return address;
}

Endpoint::Endpoint(Domain& owner, const fi_info& info, void* context)
    : DomainObject(owner, context),
      caps_(info.caps),
      orders_(info.tx_attr->msg_order & info.rx_attr->msg_order & owner.provider.orders),
      context_bytes_(context_bytes(info.mode | owner.provider.mode)),
      most_operations_(info.tx_attr->size),
      most_receives_(info.rx_attr->size),
      packet_(sizeof(Header) + kLargestPiece) {
  static fi_ops_ep operations{
      .size = sizeof(fi_ops_ep), .cancel = unsupported, .getopt = no_such_option, .setopt = no_such_option};
  static fi_ops_cm names{.size = sizeof(fi_ops_cm), .setname = unsupported, .getname = kMethod<&Endpoint::get_name>};
  static fi_ops_msg messages{.size = sizeof(fi_ops_msg),
                             .recv = kMethod<&Endpoint::receive>,
                             .recvv = unsupported,
                             .recvmsg = kMethod<&Endpoint::receive_message>,
                             .send = kMethod<&Endpoint::send>,
                             .sendv = unsupported,
                             .sendmsg = kMethod<&Endpoint::send_message>,
                             .inject = kMethod<&Endpoint::inject>,
                             .senddata = unsupported,
                             .injectdata = unsupported};
  static fi_ops_rma remote_memory{.size = sizeof(fi_ops_rma),
                                  .read = unsupported,
                                  .readv = unsupported,
                                  .readmsg = unsupported,
                                  .write = kMethod<&Endpoint::write>,
                                  .writev = unsupported,
                                  .writemsg = kMethod<&Endpoint::write_message>,
                                  .inject = unsupported,
                                  .writedata = unsupported,
                                  .injectdata = unsupported};
  ops = &operations;
  cm = &names;
  msg = &messages;
  rma = &remote_memory;
  transmit_.default_flags = info.tx_attr->op_flags;
  receive_.default_flags = info.rx_attr->op_flags;
}

Endpoint::~Endpoint() {
  for (const Side* side : {&transmit_, &receive_}) {
    if (side->queue.get() != nullptr) side->queue->detach(*this);
  }
}

int Endpoint::bind(fid_t other, uint64_t flags) {
  rule(!enabled(), "an endpoint was bound after it was enabled");
  if (other->fclass == FI_CLASS_AV) {
    addresses_.set(AddressVector::of(other));
    return 0;
  }
  for (const auto& [side, flag] : {std::pair(&transmit_, FI_TRANSMIT), std::pair(&receive_, FI_RECV)}) {
    if (!has_all(flags, flag)) continue;
    side->queue.set(CompletionQueue::of(other));
    side->queue->attach(*this);
    side->selective = has_all(flags, FI_SELECTIVE_COMPLETION);
  }
  return 0;
}

int Endpoint::control(int command, void* /*argument*/) {
  if (command != FI_ENABLE) return unsupported<int>();
  rule(addresses_.get() != nullptr && transmit_.queue.get() != nullptr && receive_.queue.get() != nullptr,
       "an endpoint was enabled without an address vector and completion queues");
  listener_ = listen_as(name_);
  watch(events_, listener_.number(), nullptr);
  return 0;
}

int Endpoint::get_name(void* address, size_t* bytes) {
  rule(enabled(), "an endpoint has no address until it is enabled");
  const size_t room = std::exchange(*bytes, domain->provider.address_bytes);
  if (room < *bytes) return -FI_ETOOSMALL;
  std::ranges::copy(address_of(name_, *bytes), static_cast<std::byte*>(address));
  return 0;
}

ssize_t Endpoint::receive(void* data, size_t bytes, void* descriptor, fi_addr_t from, void* context) {
  const iovec range{data, bytes};
  const fi_msg message{&range, &descriptor, 1, from, context};
  return receive_message(&message, receive_.default_flags);
}

ssize_t Endpoint::receive_message(const fi_msg* message, uint64_t flags) {
  rule(has_all(FI_COMPLETION | FI_MORE, flags), "a receive has the flags {:#x}", flags);
  const std::span buffer = check_buffer(*message, FI_RECV, flags);
  if (receives_.size() == most_receives_) return -FI_EAGAIN;
  Operation& operation = receives_.emplace_back(begin(receive_, message->context, FI_MSG | FI_RECV, flags));
  operation.completion.buf = buffer.data();
  operation.completion.len = buffer.size();
  match_messages();
  return 0;
}

ssize_t Endpoint::send(const void* data, size_t bytes, void* descriptor, fi_addr_t to, void* context) {
  const iovec range{const_cast<void*>(data), bytes};
  return post({&range, &descriptor, 1, to, context}, nullptr, transmit_.default_flags);
}

ssize_t Endpoint::send_message(const fi_msg* message, uint64_t flags) { return post(*message, nullptr, flags); }

ssize_t Endpoint::inject(const void* data, size_t bytes, fi_addr_t to) {
  const iovec range{const_cast<void*>(data), bytes};
  return post({&range, nullptr, 1, to}, nullptr, FI_INJECT | kBare);
}

ssize_t Endpoint::write(const void* data, size_t bytes, void* descriptor, fi_addr_t to, uint64_t address, uint64_t key,
                        void* context) {
  const iovec range{const_cast<void*>(data), bytes};
  const fi_rma_iov target{address, bytes, key};
  return post({&range, &descriptor, 1, to, context}, &target, transmit_.default_flags);
}

ssize_t Endpoint::write_message(const fi_msg_rma* message, uint64_t flags) {
  rule(message->rma_iov_count == 1, "a write has {} targets", message->rma_iov_count);
  return post({message->msg_iov, message->desc, message->iov_count, message->addr, message->context}, message->rma_iov,
              flags);
}

ssize_t Endpoint::post(const fi_msg& message, const fi_rma_iov* target, uint64_t flags) {
  const Provider& provider = domain->provider;
  const bool is_write = target != nullptr;
  const bool injected = has_all(flags, FI_INJECT);
  const bool until_delivered = has_all(flags, FI_DELIVERY_COMPLETE);
  const uint64_t kind = is_write ? FI_RMA | FI_WRITE : FI_MSG | FI_SEND;
  const std::span bytes = check_buffer(message, is_write ? FI_WRITE : FI_SEND, flags);
  const size_t most = injected ? provider.inject_bytes : is_write ? provider.largest_transfer : kLargestPiece;

  rule(has_all(FI_COMPLETION | FI_MORE | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE |
                   kBare,
               flags),
       "a transfer has the flags {:#x}", flags);
  rule(!until_delivered || provider.delivery != Delivery::kRefused, "{} has no FI_DELIVERY_COMPLETE", provider.fabric);
  rule((caps_ & kind) != 0, "the endpoint was opened without {}", is_write ? "FI_RMA" : "FI_MSG");
  rule(bytes.size() <= most, "a transfer has {} bytes; the most is {}", bytes.size(), most);
  rule(!is_write || target->len == bytes.size(), "a write's source and target differ in length");

  // As in a real provider, the first attempt only starts the connection.
  const uint64_t name = addresses_->name_of(message.addr);
  if (!link_to_.contains(name)) {
    link_to_[name] = &add_link(connect_to(name), true);
    return -FI_EAGAIN;
  }
  // A connection has a shorter queue of its own, so a caller that keeps to the endpoint's size is refused too.
  Link& link = *link_to_[name];
  const size_t on_link = std::ranges::count(operations_ | std::views::values, &link, &Operation::link);
  if (operations_.size() >= most_operations_ || on_link >= provider.depth / 4) return -FI_EAGAIN;

  const uint64_t number = ++operations_begun_;
  operations_.emplace(number, begin(transmit_, message.context, kind, flags)).first->second.link = &link;
  const Header header{.initiator = name_,
                      .operation = number,
                      .orders = orders_,
                      .key = is_write ? target->key : 0,
                      .address = is_write ? target->addr : 0,
                      .is_write = is_write,
                      .ack_after_landing = until_delivered && provider.delivery == Delivery::kKept};
  cut(link, header, bytes, injected);
  if (!link.socket) fail_operations(link);
  return 0;
}

std::span<std::byte> Endpoint::check_buffer(const fi_msg& message, uint64_t access, uint64_t flags) const {
  rule(enabled(), "an endpoint was used before it was enabled");
  rule(message.iov_count == 1, "a transfer has {} buffers", message.iov_count);
  const std::span buffer(static_cast<std::byte*>(message.msg_iov->iov_base), message.msg_iov->iov_len);
  const void* descriptor = message.desc == nullptr ? nullptr : *message.desc;
  const auto any_region = [&](const auto& test) {
    return std::ranges::any_of(domain->regions, [&](const auto& entry) {
      return entry.second->holds(buffer.data(), buffer.size()) && test(*entry.second);
    });
  };
  if (descriptor != nullptr) {
    rule(any_region([&](const Region& region) { return &region == descriptor && region.allows(*this, access); }),
         "a descriptor is not that of an enabled region which holds the buffer and allows the access {:#x}", access);
  } else {
    rule(!domain->demands(FI_MR_LOCAL) || has_all(flags, kBare), "FI_MR_LOCAL demands a descriptor");
    rule(!any_region(std::mem_fn(&Region::on_gpu)), "FI_MR_HMEM demands a descriptor for GPU memory");
  }
  return buffer;
}

Endpoint::Operation Endpoint::begin(const Side& side, void* context, uint64_t kind, uint64_t flags) const {
  const bool reported = !has_all(flags, kBare) && (!side.selective || has_all(flags, FI_COMPLETION));
  const bool lends_context = reported && context_bytes_ > 0;
  if (lends_context) {
    rule(context != nullptr, "the mode demands a context of {} bytes", context_bytes_);
    const auto has_it = [&](const Operation& other) { return other.completion.op_context == context; };
    rule(std::ranges::none_of(receives_, has_it) && std::ranges::none_of(operations_ | std::views::values, has_it),
         "two operations have one context");
    std::fill_n(static_cast<std::byte*>(context), context_bytes_, kScribble);
  }
  return {{.op_context = context, .flags = kind}, reported, lends_context};
}

void Endpoint::complete(const Side& side, const Operation& operation) const {
  if (operation.lends_context) {
    const std::span context(static_cast<const std::byte*>(operation.completion.op_context), context_bytes_);
    rule(std::ranges::count(context, kScribble) == std::ssize(context), "a context changed during its operation");
  }
  if (operation.reported || operation.completion.err != 0) side.queue->add(operation.completion);
}

}  // namespace mock_fabric
