#include "core/backend.hpp"

#include <algorithm>
#include <climits>
#include <type_traits>

#include "core/replicas.hpp"
#include "cpu/host_backend.hpp"
#include "cpu/team.hpp"
#include "cross/combine.hpp"
#include "cross/dispatch.hpp"
#include "memory/system.hpp"
#include "transfer/run.hpp"

namespace expertway {
namespace {

// More threads than this seldom find more memory bandwidth.
constexpr int kMostDefaultThreads = 8;

struct OneThread {
  static Capabilities capabilities(int sharers) {
    return {.default_channels = std::clamp(usable_cores() / sharers, 1, kMostDefaultThreads),
            .max_channels = kMaxChannels,
            .scratch_bytes = INT_MAX,
            .round_bytes = INT_MAX,
            .most_channel_round_bytes = 512 << 10,
            .streaming_pieces = {kMaxRowBytes, kMaxRowBytes, kMaxRowBytes, cpu::Team::kTailWithRow},
            .decode_pieces = {}};
  }

  template <class AnyCall>
  static void run(const AnyCall& call, int channel, std::byte* scratch, cpu::Interruption& interruption) {
    const Call* peers = nullptr;
    if constexpr (std::is_base_of_v<Call, AnyCall>) peers = &call;
    cpu::Team team(channel, scratch, peers, &interruption);
    expertway::run(team, call);
  }

  template <class AnyCall>
  static void run(const Crossed<AnyCall>& call, int channel, std::byte* scratch, cpu::Interruption& interruption) {
    const Call* peers = &call;
    cpu::Interruption* const polled = &interruption;
    CrossingTeam<cpu::Team> team(call.crossing, call.crossing.desk->directory, channel, scratch, peers, polled);
    expertway::run(team, call);
  }
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(std::function<bool()> interrupted) {
  return std::make_unique<cpu::HostBackend<OneThread>>(std::move(interrupted));
}

}  // namespace expertway
