#include "backend.hpp"

#include <type_traits>

#include "core/replicas.hpp"
#include "cpu/host_backend.hpp"
#include "cross/combine.hpp"
#include "cross/dispatch.hpp"
#include "team.hpp"
#include "transfer/run.hpp"

namespace expertway {
namespace test::block {
namespace {

template <class Team, class AnyCall>
void run_thread(const AnyCall& call, Shared& shared, int thread) {
  Team team(shared, thread);
  expertway::run(team, call);
}

template <class Team, class AnyCall>
void run_thread(const Crossed<AnyCall>& call, Shared& shared, int thread) {
  CrossingTeam<Team> team(call.crossing, call.crossing.desk->directory, shared, thread);
  expertway::run(team, call);
}

template <class Team, class AnyCall>
void run_block(const AnyCall& call, int channel, std::byte* scratch) {
  std::memset(scratch, kGarbage, call.scratch_bytes);
  Shared shared{.channel = channel, .warps = Team::kWarps, .scratch = scratch, .aligned = false};
  Grid grid{Team::kWarps, Team::kLanes, (settings.seed * kMaxChannels) + channel};
  if constexpr (std::is_base_of_v<RoutedCall, AnyCall>) {
    shared.aligned = call.aligned;
    grid.slow = call.rank == settings.slow_rank;
    grid.seed = (((grid.seed * kMaxRanks) + call.rank) * 997) + static_cast<uint32_t>((call.serial * 16) + call.steps);
  }
  if constexpr (std::is_base_of_v<TransferCall, AnyCall>) {
    thread_local uint32_t launches = 0;
    shared.aligned = call.aligned;
    grid.seed = (((grid.seed * kMaxRanks) + call.rank) * 997) + launches++;
  }
  const auto carry_flags = [&] {
    // Only these two kernels have warps for that.
    if constexpr (std::is_same_v<AnyCall, DispatchCall> || std::is_same_v<AnyCall, CombineCall>) {
      shared.carry_flags(call);
    }
  };
  run(grid, [&](int thread) { run_thread<Team>(call, shared, thread); }, carry_flags);
  carry_flags();
}

struct SimulatedBlock {
  /// With the shared memory of an A100, which has the least of the data-centre GPUs.
  static Capabilities capabilities(int /*sharers*/) {
    return {.default_channels = 2,
            .max_channels = 8,
            .scratch_bytes = (163 << 10) - cuda::kStaticSharedBytes,
            .round_bytes = 4 << 20,
            .most_channel_round_bytes = 128 << 10,
            .streaming_pieces = cuda::kStreamingPieces,
            .decode_pieces = {}};
  }

  template <class AnyCall>
  static void run(const AnyCall& call, int channel, std::byte* scratch, cpu::Interruption& /*interruption*/) {
    if (settings.shape == Shape::kSmall) return run_block<Team<6, 4>>(call, channel, scratch);
    run_block<Team<cuda::kWorkerWarps, 32>>(call, channel, scratch);
  }
};

}  // namespace
}  // namespace test::block

// The library is static, so the linker takes this in place of the one in cpu/backend.cpp.
std::unique_ptr<Backend> make_cpu_backend(std::function<bool()> interrupted) {
  return std::make_unique<cpu::HostBackend<test::block::SimulatedBlock>>(std::move(interrupted));
}

}  // namespace expertway
