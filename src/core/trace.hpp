// NVTX ranges in the domain "expertway". A build without CUDA has none.
#pragma once

#ifdef EXPERTWAY_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace expertway {

/// Lasts for its scope.
class TraceRange {
 public:
  TraceRange(const TraceRange&) = delete;
  TraceRange(TraceRange&&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  TraceRange& operator=(TraceRange&&) = delete;

#ifdef EXPERTWAY_WITH_CUDA
  explicit TraceRange(const char* name) {
    nvtxEventAttributes_t event{};
    event.version = NVTX_VERSION;
    event.size = sizeof(event);
    event.messageType = NVTX_MESSAGE_TYPE_ASCII;
    event.message.ascii = name;  // NOLINT(*-union-access)
    nvtxDomainRangePushEx(domain(), &event);
  }
  ~TraceRange() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() {
    static auto* const handle = nvtxDomainCreateA("expertway");  // NOLINT(*-avoid-non-const-global-variables)
    return handle;
  }
#else
  explicit TraceRange(const char* /*name*/) {}
  ~TraceRange() = default;
#endif
};

}  // namespace expertway
