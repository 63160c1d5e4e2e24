// What all of libfabric's objects have in common.
#pragma once

#include <rdma/fabric.h>

#include <atomic>
#include <mutex>

#include "rules.hpp"

namespace mock_fabric {

/// `Handle` is the structure that the caller sees, which begins with a `fid`.
template <class Self, class Handle, size_t kClass>
class Object : public Handle {
 public:
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): `DomainObject` may stand between this and `Self`.
  explicit Object(void* context) : Handle{} {
    static fi_ops operations{.size = sizeof(fi_ops),
                             .close = kChecked<close>,
                             .bind = kChecked<bind_to>,
                             .control = kChecked<run_command>,
                             .ops_open = unsupported};
    this->fid = {.fclass = kClass, .context = context, .ops = &operations};
  }
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  static Self& of(void* handle) {
    rule(handle != nullptr && static_cast<fid_t>(handle)->fclass == kClass, "expected {}", Self::kWhat);
    return static_cast<Self&>(*static_cast<Handle*>(handle));
  }

  virtual int bind(fid_t /*other*/, uint64_t /*flags*/) { return unsupported<int>(); }
  virtual int control(int /*command*/, void* /*argument*/) { return unsupported<int>(); }
  /// For the length of a call.
  virtual std::unique_lock<std::mutex> enter() { return {}; }

  static int close(fid_t handle) {
    Self& self = of(handle);
    const auto lock = self.enter();
    rule(self.users == 0, "{} was closed before {} objects that depend on it", Self::kWhat, self.users.load());
    delete &self;
    return 0;
  }

  static int bind_to(fid_t handle, fid_t other, uint64_t flags) {
    const auto lock = of(handle).enter();
    return of(handle).bind(other, flags);
  }

  static int run_command(fid_t handle, int command, void* argument) {
    const auto lock = of(handle).enter();
    return of(handle).control(command, argument);
  }

  std::atomic<int> users = 0;
};

/// Refers to an object, or to none, and keeps it from being closed.
template <class T>
class Use {
 public:
  Use() = default;
  explicit Use(T& object) { set(object); }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() {
    if (object_ != nullptr) --object_->users;
  }

  void set(T& object) {
    rule(object_ == nullptr, "{} was bound twice", T::kWhat);
    object_ = &object;
    ++object.users;
  }

  [[nodiscard]] T* get() const { return object_; }
  T* operator->() const { return object_; }

 private:
  T* object_ = nullptr;
};

}  // namespace mock_fabric
