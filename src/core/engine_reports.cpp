// What an engine tells about itself: its statistics, and its lines in the log.
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "core/engine.hpp"
#include "core/log.hpp"
#include "core/meters.hpp"

namespace expertway {

void Engine::reset_meters() {
  const std::vector<std::byte> zeros(sizeof(Meters));
  backend_->write(meters_.base, zeros.data(), zeros.size());
  metered_since_ = std::chrono::steady_clock::now();
}

Statistics Engine::statistics(Stream stream) {
  require(common_.meters != nullptr,
          "this exchange keeps no statistics; create it with statistics, or set EXPERTWAY_STATISTICS=1");
  require(!backend_->capturing(stream), "statistics cannot be read during CUDA graph capture");
  await_stream(stream);
  const auto meters = std::make_unique<Meters>();
  backend_->read(meters.get(), common_.meters, sizeof(Meters));

  Statistics totals;
  totals.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - metered_since_).count();
  backend_->read(&totals.calls, &common_.control(rank())->started[0], sizeof(totals.calls));
  totals.expert_tokens.assign(std::begin(meters->expert_tokens), std::end(meters->expert_tokens));
  while (std::ssize(totals.expert_tokens) > config_.experts && totals.expert_tokens.back() == 0) {
    totals.expert_tokens.pop_back();
  }
  for (int peer = 0; peer < ranks(); ++peer) {
    const Meters::Waits& waits = meters->waits[peer];
    PeerStatistics entry{
        .dispatch_wait_ns = waits.dispatch_ns, .combine_wait_ns = waits.combine_ns, .link_wait_ns = waits.link_ns};
    for (const auto& of_channel : meters->bytes) {
      entry.dispatch_bytes += of_channel[peer].dispatch;
      entry.combine_bytes += of_channel[peer].combine;
    }
    totals.peers.push_back(entry);
  }
  return totals;
}

void Engine::log_connection(std::string_view event) const {
  const bool on_cpu = config_.device == kCpu;
  std::string line = fmt::format("rank {} of {} {} an exchange on {}: {} {} ({}, of at most {}), a window of {} bytes",
                                 rank(), ranks(), event, on_cpu ? "the CPU" : fmt::format("cuda:{}", config_.device),
                                 sms_, on_cpu ? "threads" : "SMs",
                                 config_.sms > 0 ? fmt::format("{} asked for", config_.sms) : "the default",
                                 capabilities_.max_channels, config_.window_bytes);
  if (proxy() == nullptr) {
    line += "; one node, so no network";
  } else {
    const Transport transport = proxy()->transport();
    line +=
        fmt::format("; node {} of {}, in {} mode, by {} over {}{} ({})", nodes_[rank()], std::ranges::max(nodes_) + 1,
                    config_.mode == Mode::kDirect ? "direct" : "relay", transport.provider,
                    fmt::join(transport.nics, ", "), transport.staged ? " through host memory" : "", transport.reason);
  }
  if (config_.carry_on) line += fmt::format("; carries on, with {} ranks absent", std::ranges::count(nodes_, -1));
  if (common_.meters != nullptr) line += "; keeps statistics";
  write_log(LogLevel::kInfo, line);
}

Engine::~Engine() {
  write_log(LogLevel::kInfo, "rank " + std::to_string(rank()) + " of " + std::to_string(ranks()) +
                                 " closes its exchange" + (has_ended() ? ", which had failed" : ""));
}

}  // namespace expertway
