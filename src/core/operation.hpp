// One call on the host, from the checks of its arguments to its receive half.
#pragma once

#include <memory>
#include <utility>

#include "core/engine.hpp"

namespace expertway {

/// Constructed and run under the engine's lock. The constructor checks the arguments and sends nothing.
/// It keeps the inputs alive, since the receive half may read them.
template <class Result>
class Operation {
 public:
  explicit Operation(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
  Operation(const Operation&) = delete;
  Operation(Operation&&) = delete;
  Operation& operator=(const Operation&) = delete;
  Operation& operator=(Operation&&) = delete;
  virtual ~Operation() = default;

  /// The send half, or with `both` the whole call.
  virtual void send(bool both) = 0;
  virtual void receive(Stream stream) = 0;

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] Result& result() { return result_; }
  [[nodiscard]] virtual bool reads_input() const = 0;

 protected:
  /// By the bound where there is one, so that the answer is the same on every rank.
  static bool may_stream(const Geometry& geometry, const Routing& routing) {
    return routing.max_tokens == 0 ? !routing.exact || !routing.received
                                   : !geometry.holds(static_cast<int>(routing.max_tokens));
  }

 private:
  std::shared_ptr<Engine> engine_;
  Result result_;
};

/// Takes either `topk_ids` or a routing to replay.
std::unique_ptr<Operation<Batch>> make_dispatch(std::shared_ptr<Engine> engine, const Tensor& x, const Tensor& topk_ids,
                                                std::shared_ptr<const Routing> replayed, const Tensor& topk_weights,
                                                const DispatchOptions& options);

std::unique_ptr<Operation<Tensor>> make_combine(std::shared_ptr<Engine> engine, const Tensor& y, const Batch& batch,
                                                const CombineOptions& options);

}  // namespace expertway
