// What pipelines, tables, collectives and replicas have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "expertway/error.hpp"
#include "expertway/options.hpp"
#include "expertway/tensor.hpp"

namespace expertway {

class Mesh;

inline constexpr int64_t kMaxStorageBytes = int64_t{1} << 40U;  ///< Per rank.

/// The fields mean what those of `Config` do.
struct PeerConfig {
  Device device = kCpu;
  int sms = 0;
  double timeout_seconds = 60;
  std::function<bool()> interrupted;
};

/// Creation is collective: if it fails on one rank, it throws on all. Calls, streams and failures are as for an
/// `Exchange`, and every call can be captured in a graph. Copies share the same memory and links.
class Peers {
 public:
  /// Throws if a call that has already run failed. Every call begins with this.
  void check() const;
  /// Waits for this rank's calls and for `stream`, then checks.
  void synchronize(Stream stream = nullptr);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// The most that a call uses.
  [[nodiscard]] int sms() const;
  [[nodiscard]] const std::vector<int>& nodes() const;

 protected:
  explicit Peers(std::shared_ptr<Mesh> mesh) : mesh_(std::move(mesh)) {}
  [[nodiscard]] Mesh& mesh() const { return *mesh_; }

 private:
  std::shared_ptr<Mesh> mesh_;
};

}  // namespace expertway
