// A NIC, and the objects that are opened on it.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_eq.h>

#include <deque>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "memory/system.hpp"
#include "object.hpp"
#include "provider.hpp"

namespace mock_fabric {

class Endpoint;
class Region;

class Fabric : public Object<Fabric, fid_fabric, FI_CLASS_FABRIC> {
 public:
  static constexpr auto kWhat = "a fabric";
  Fabric(const Provider& chosen, void* context);

  const Provider provider;
};

class Domain : public Object<Domain, fid_domain, FI_CLASS_DOMAIN> {
 public:
  static constexpr auto kWhat = "a domain";
  Domain(Fabric& fabric, const fi_info& info, void* context);

  /// For the length of a call on any of its objects.
  std::unique_lock<std::mutex> lock();
  [[nodiscard]] bool demands(int mr_mode) const { return has_all(mr_mode_, mr_mode); }

  const Provider& provider;
  const uint64_t caps;
  std::mt19937_64 random;
  std::map<uint64_t, Region*> regions;  // By key.

 private:
  Use<Fabric> fabric_;
  int mr_mode_;
  bool one_thread_at_a_time_;
  std::mutex mutex_;
};

template <class Self, class Handle, size_t kClass>
class DomainObject : public Object<Self, Handle, kClass> {
 public:
  std::unique_lock<std::mutex> enter() override { return domain->lock(); }

  const Use<Domain> domain;

 private:
  friend Self;
  DomainObject(Domain& owner, void* context) : Object<Self, Handle, kClass>(context), domain(owner) {}
};

/// Makes a member function of a `DomainObject` fit libfabric's tables.
template <auto kMember>
struct Entry;

template <class Self, class Result, class... Args, Result (Self::*kMember)(Args...)>
struct Entry<kMember> {
  static Result call(void* handle, Args... args) {
    const auto lock = Self::of(handle).enter();
    return (Self::of(handle).*kMember)(args...);
  }
};

template <auto kMember>
constexpr auto kMethod = kChecked<Entry<kMember>::call>;

/// An endpoint's address begins with a random name.
class AddressVector : public DomainObject<AddressVector, fid_av, FI_CLASS_AV> {
 public:
  static constexpr auto kWhat = "an address vector";
  AddressVector(Domain& owner, const fi_av_attr& attributes, void* context);

  [[nodiscard]] uint64_t name_of(fi_addr_t address) const;
  [[nodiscard]] bool knows(uint64_t name) const { return std::ranges::count(names_, name) > 0; }

 private:
  int insert(const void* addresses, size_t count, fi_addr_t* inserted, uint64_t flags, void* context);

  fi_addr_t first_;  // Only a table's addresses count from zero.
  std::vector<uint64_t> names_;
};

class Region : public DomainObject<Region, fid_mr, FI_CLASS_MR> {
 public:
  static constexpr auto kWhat = "a memory region";
  Region(Domain& owner, const fi_mr_attr& attributes, uint64_t flags);
  ~Region() override;

  int bind(fid_t endpoint, uint64_t flags) override;
  int control(int command, void* argument) override;

  [[nodiscard]] bool allows(const Endpoint& endpoint, uint64_t access) const;
  /// Null unless the whole range, as a peer would name it, is inside.
  [[nodiscard]] std::byte* find(uint64_t address, size_t bytes) const;
  [[nodiscard]] bool holds(const void* data, size_t bytes) const;
  [[nodiscard]] bool on_gpu() const { return on_gpu_; }
  void write(std::byte* to, std::span<const std::byte> bytes);

 private:
  std::span<std::byte> memory_;
  uint64_t access_;
  bool on_gpu_;
  uint64_t key_;
  Use<Endpoint> endpoint_;
};

class CompletionQueue : public DomainObject<CompletionQueue, fid_cq, FI_CLASS_CQ> {
 public:
  static constexpr auto kWhat = "a completion queue";
  CompletionQueue(Domain& owner, const fi_cq_attr& attributes, void* context);

  int control(int command, void* argument) override;
  int try_wait();
  void attach(Endpoint& endpoint);
  void detach(Endpoint& endpoint) { std::erase(endpoints_, &endpoint); }
  void add(const fi_cq_err_entry& entry);

 private:
  ssize_t read(void* entries, size_t count);
  ssize_t read_error(fi_cq_err_entry* entry, uint64_t flags);

  size_t capacity_;
  size_t entry_bytes_;
  bool waitable_;
  expertway::Descriptor events_;  // Ready when an endpoint's sockets are, or the timer.
  expertway::Descriptor timer_;
  std::vector<Endpoint*> endpoints_;
  std::deque<fi_cq_err_entry> entries_;
};

}  // namespace mock_fabric
