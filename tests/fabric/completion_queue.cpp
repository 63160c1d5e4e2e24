#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <cstring>

#include "domain.hpp"
#include "endpoint.hpp"

namespace mock_fabric {
namespace {

using expertway::check_system;

/// Each format is the beginning of an `fi_cq_err_entry`.
size_t entry_bytes(fi_cq_format format) {
  if (format == FI_CQ_FORMAT_TAGGED) return sizeof(fi_cq_tagged_entry);
  if (format == FI_CQ_FORMAT_DATA) return sizeof(fi_cq_data_entry);
  return format == FI_CQ_FORMAT_MSG ? sizeof(fi_cq_msg_entry) : sizeof(fi_cq_entry);
}

const char* describe_error(fid_cq* /*queue*/, int error, const void* /*data*/, char* text, size_t bytes) {
  if (text != nullptr) std::snprintf(text, bytes, "%s", fi_strerror(error));
  return fi_strerror(error);
}

}  // namespace

CompletionQueue::CompletionQueue(Domain& owner, const fi_cq_attr& attributes, void* context)
    : DomainObject(owner, context),
      capacity_(attributes.size == 0 ? kLargestQueue : attributes.size),
      entry_bytes_(entry_bytes(attributes.format)),
      waitable_(attributes.wait_obj != FI_WAIT_NONE && owner.provider.has_wait_descriptor),
      events_(make_event_set()),
      timer_(check_system(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "make a timer")) {
  static fi_ops_cq operations{.size = sizeof(fi_ops_cq),
                              .read = kMethod<&CompletionQueue::read>,
                              .readfrom = unsupported,
                              .readerr = kMethod<&CompletionQueue::read_error>,
                              .sread = unsupported,
                              .sreadfrom = unsupported,
                              .signal = unsupported,
                              .strerror = describe_error};
  ops = &operations;
  watch(events_, timer_.number(), nullptr);
}

int CompletionQueue::control(int command, void* argument) {
  if (command != FI_GETWAIT || !waitable_) return -FI_ENOSYS;
  *static_cast<int*>(argument) = events_.number();
  return 0;
}

int CompletionQueue::try_wait() {
  rule(waitable_, "fi_trywait was called on a queue that has no wait object");
  if (!entries_.empty()) return -FI_EAGAIN;
  Time due = Time::max();
  for (const Endpoint* endpoint : endpoints_) due = std::min(due, endpoint->next_due());
  itimerspec alarm{};  // Zero stops the timer.
  if (due != Time::max()) {
    const auto [seconds, nanoseconds] =
        std::div(std::chrono::nanoseconds(due.time_since_epoch()).count(), 1'000'000'000L);
    alarm.it_value = {seconds, nanoseconds};
  }
  return check_system(timerfd_settime(timer_.number(), TFD_TIMER_ABSTIME, &alarm, nullptr), "set a timer");
}

void CompletionQueue::attach(Endpoint& endpoint) {
  if (std::ranges::count(endpoints_, &endpoint) > 0) return;
  endpoints_.push_back(&endpoint);
  watch(events_, endpoint.descriptor(), nullptr);
}

void CompletionQueue::add(const fi_cq_err_entry& entry) { entries_.push_back(entry); }

ssize_t CompletionQueue::read(void* entries, size_t count) {
  for (Endpoint* endpoint : endpoints_) endpoint->progress();
  rule(entries_.size() <= capacity_ || domain->provider.guards_completion_queue,
       "a completion queue of {} entries was overrun", capacity_);
  size_t taken = 0;
  for (; taken < count && !entries_.empty() && entries_.front().err == 0; ++taken, entries_.pop_front()) {
    std::memcpy(static_cast<std::byte*>(entries) + taken * entry_bytes_, &entries_.front(), entry_bytes_);
  }
  if (taken > 0) return static_cast<ssize_t>(taken);
  return entries_.empty() || entries_.front().err == 0 ? -FI_EAGAIN : -FI_EAVAIL;
}

ssize_t CompletionQueue::read_error(fi_cq_err_entry* entry, uint64_t /*flags*/) {
  if (entries_.empty() || entries_.front().err == 0) return -FI_EAGAIN;
  *entry = entries_.front();
  entry->prov_errno = entry->err;
  entries_.pop_front();
  return 1;
}

}  // namespace mock_fabric
