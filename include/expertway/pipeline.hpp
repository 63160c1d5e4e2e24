#pragma once

#include <optional>

#include "expertway/peers.hpp"

namespace expertway {

inline constexpr int kMaxInFlight = 32;

struct PipelineConfig {
  int64_t max_bytes = 0;  ///< Of a tensor.
  int in_flight = 2;      ///< Tensors that one rank can send to another before that receives any.
  /// Two ranks are linked if either lists the other. By default all are. Each link takes memory.
  std::optional<std::vector<int>> peers;
};

/// Passes contiguous tensors between pairs of ranks, in order. Only the two ranks of a pair take part in its calls.
class Pipeline : public Peers {
 public:
  Pipeline(const Group& group, const PeerConfig& config, const PipelineConfig& pipeline);

  /// The tensor may be overwritten by later work on `stream`.
  void send(const Tensor& tensor, int peer, Stream stream = nullptr);
  /// `out` must have as many bytes as the tensor that was sent.
  void receive(const Tensor& out, int peer, Stream stream = nullptr);

 private:
  void pass_on(const Tensor& tensor, int peer, bool receives, Stream stream);

  int64_t max_bytes_;
};

}  // namespace expertway
