#pragma once

#include <optional>
#include <string_view>
#include <utility>

#include "gil.hpp"
#include "torch.hpp"

namespace expertway::python {

/// An object of the library that Python can close. Copies of a `Native` share its state.
template <class Native>
class Closable {
 public:
  template <class... Arguments>
  Closable(std::string_view noun, Device device, const Arguments&... arguments)
      : native_(without_gil([&] { return Native(arguments...); })), noun_(noun), device_(device) {}

  /// Works on a copy, so that another thread may close this one meanwhile.
  template <class Work>
  auto use(Work work) -> decltype(work(std::declval<Native&>())) {
    if (!native_) raise(ErrorCode::kInvalidArgument, "the {} is closed", noun_);
    require_outside_handler();
    Native native = *native_;
    return without_gil([&] { return work(native); });
  }

  /// Calls a method, with the current stream as its last argument.
  template <class Method, class... Arguments>
  void on_stream(Method method, const Arguments&... arguments) {
    use([&, stream = current_stream(device_)](Native& native) { (native.*method)(arguments..., stream); });
  }

  void close() {
    auto closing = std::exchange(native_, std::nullopt);
    without_gil([&] { closing.reset(); });
  }

  [[nodiscard]] Device device() const { return device_; }

 private:
  std::optional<Native> native_;
  std::string_view noun_;
  Device device_;
};

}  // namespace expertway::python
