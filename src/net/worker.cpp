#include "net/worker.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace expertway::net {
namespace {

using namespace std::chrono_literals;

constexpr auto kDrainPatience = 2s;
/// A kernel cannot ring the doorbell, so the thread stays awake across the gaps between a model's layers.
constexpr auto kGpuSpin = 20ms;
constexpr auto kLongSleep = 1ms;
/// For what no descriptor announces, up to `kAlert` after the last activity.
constexpr auto kShortSleep = 20us;
constexpr auto kAlert = 20ms;

}  // namespace

Worker::Worker(Hub& hub, const Provider& provider, Endpoints endpoints, const std::vector<Route>& routes, int index,
               int count)
    : hub_(hub),
      endpoints_(std::move(endpoints)),
      notice_due_(index == 0),
      sender_(hub, provider, routes),
      receiver_(hub) {
  for (int ring = index; ring < kRings; ring += count)
    rings_.emplace_back(hub.board().rings[ring], hub.config.first_ticket);
  thread_ = std::jthread([this](const std::stop_token& stop) {
    pthread_setname_np(pthread_self(), "expertway-proxy");
    run(stop);
  });
}

std::future<bool> Worker::ask(Errand errand) {
  request_ = {errand, {}};
  std::future<bool> answer = request_.answer.get_future();
  // Publishes the request, and the commands that the caller has seen published. Partner: `take_request`.
  asked_.store(true, std::memory_order_release);
  return answer;
}

void Worker::wake() {
  helped_.store(false, std::memory_order_relaxed);
  doorbell_.ring();
}

void Worker::help() {
  helped_.store(true, std::memory_order_relaxed);
  if (const std::unique_lock lock(turn_mutex_, std::try_to_lock); lock) {
    while (guarded_turn()) {
    }
  }
}

void Worker::run(const std::stop_token& stop) {
  const std::stop_callback wake_to_stop(stop, [this] { wake(); });
  while (!stop.stop_requested()) {
    descriptors_.clear();
    std::chrono::nanoseconds rest = kLongSleep;
    if (!helped_.exchange(false, std::memory_order_relaxed)) {
      const std::scoped_lock lock(turn_mutex_);
      if (guarded_turn()) continue;
      rest = prepare_rest();
    }
    if (rest == 0ns) {
      std::this_thread::yield();
    } else if (doorbell_.sleep(descriptors_, rest)) {
      const std::scoped_lock lock(turn_mutex_);
      last_busy_ = Clock::now();
    }
  }
}

bool Worker::guarded_turn() {
  try {
    if (!broken_ && turn()) {
      last_busy_ = now_;
      return true;
    }
  } catch (const std::exception& error) {
    broken_ = true;
    hub_.break_link(hub_.rank, fmt::format("the proxy failed: {}", error.what()));
  }
  // Nothing more can be done, but those who ask need an answer.
  if (broken_ && (take_request() || drain_)) answer(false);
  return false;
}

bool Worker::turn() {
  now_ = Clock::now();
  sender_.set_time(now_);
  // Reading comes before posting: a socket that fails to send to a closed peer drops what it has not yet read.
  bool busy = poll_endpoints();
  busy |= receiver_.raise_counters();
  if (take_request()) begin_errand();
  busy |= read_board();
  busy |= sender_.advance();
  if (drain_) check_drain();
  return busy;
}

bool Worker::poll_endpoints() {
  events_.completions.clear();
  events_.messages.clear();
  for (const auto& endpoint : endpoints_) endpoint->poll(events_);
  for (const Completion& completion : events_.completions) sender_.complete(completion);
  for (const Message& message : events_.messages) {
    if (const std::optional<int> leaving = receiver_.accept(message)) sender_.on_goodbye(*leaving);
  }
  return !events_.completions.empty() || !events_.messages.empty();
}

bool Worker::read_board() {
  // Acquires `outgoing`. Partner: the release by the kernel that gave up.
  if (notice_due_ && load_acquire(&hub_.board().raised) != 0) {
    notice_due_ = false;
    sender_.add_notices();
  }
  if (!sender_.has_room()) return false;
  int taken = 0;
  for (RingReader& ring : rings_) taken += ring.take([&](const Write& write) { sender_.add(write); });
  return taken > 0;
}

bool Worker::take_request() {
  // Acquires the request. Partner: `ask`, which does not come again before the answer.
  if (!asked_.load(std::memory_order_acquire)) return false;
  asked_.store(false, std::memory_order_relaxed);
  drain_ = std::make_unique<Drain>(std::move(request_), now_);
  return true;
}

void Worker::begin_errand() {
  if (drain_->request.errand == Errand::kDrain) {
    for (const RingReader& ring : rings_) drain_->tickets.push_back(ring.published());
    return;
  }
  drain_->first = sender_.mark();  // A write that is stuck has been waited for already.
  if (drain_->request.errand == Errand::kConnect) {
    sender_.add_hellos();
  } else {
    sender_.add_goodbyes();
  }
  drain_->mark = sender_.mark();
}

void Worker::check_drain() {
  Drain& drain = *drain_;
  if (!drain.mark && std::ranges::equal(rings_, drain.tickets, std::greater_equal(), &RingReader::taken)) {
    drain.mark = sender_.mark();
  }
  if (drain.mark && sender_.settled(drain.first, *drain.mark)) {
    answer(true);
    return;
  }
  // Hellos and goodbyes have the sender's own deadlines.
  if (drain.request.errand == Errand::kDrain && now_ - std::max(drain.began, sender_.last_moved()) > kDrainPatience) {
    answer(false);
  }
}

void Worker::answer(bool done) { std::exchange(drain_, nullptr)->request.answer.set_value(done); }

/// Lists what to wait for, and returns for how long at most.
std::chrono::nanoseconds Worker::prepare_rest() {
  if (broken_) return kLongSleep;
  if (hub_.config.gpu && now_ - last_busy_ < kGpuSpin) return 0ns;
  bool announced = true;
  for (const auto& endpoint : endpoints_) {
    if (!endpoint->may_wait()) return 0ns;
    if (const std::optional<int> descriptor = endpoint->wait_descriptor()) {
      descriptors_.push_back({*descriptor, POLLIN, 0});
    } else {
      announced = false;
    }
  }
  return !announced && now_ - last_busy_ < kAlert ? kShortSleep : kLongSleep;
}

}  // namespace expertway::net
