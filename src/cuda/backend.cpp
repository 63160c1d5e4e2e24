#include "core/backend.hpp"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "core/collective.hpp"
#include "core/require.hpp"
#include "cuda/kernels.hpp"
#include "cuda/on_device.hpp"
#include "cuda/proxy_access.hpp"
#include "memory/cuda_driver.hpp"
#include "memory/node.hpp"

namespace expertway {
namespace {

constexpr int kOldestMajor = 8;
constexpr int kFirstMajorWithEarlyLaunch = 9;

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

struct LastCall {
  Stream stream = nullptr;
  uint64_t capture = UINT64_MAX;  // Matches no stream's until there has been a call.
};

struct Kernel {
  const void* function;
  int threads;
  int scratch_bytes;
};

Kernel decode(const void* function) { return {function, cuda::kDecodeThreads, cuda::kDecodeScratchBytes}; }

/// Kernels, graph replays among them, may still be using what `release` frees. Errors are ignored: the process may be
/// ending.
template <class Release>
void release_when_idle(Device device, Release release) {
  Device before = device;
  cudaGetDevice(&before);
  cudaSetDevice(device);
  cudaDeviceSynchronize();
  release();
  if (before != device) cudaSetDevice(before);
}

/// Lets kernels read host memory at the same address. Ranks that are threads share a mapping, and so the result.
std::shared_ptr<void> pin(const Windows& windows, size_t bytes) {
  static std::mutex mutex;
  static std::map<void*, std::weak_ptr<void>> all;
  const std::scoped_lock lock(mutex);
  std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
  if (auto existing = all[windows.base].lock()) return existing;

  const cudaError_t status = cudaHostRegister(windows.base, bytes, cudaHostRegisterMapped | cudaHostRegisterPortable);
  CudaDriver::check(status, "pin host memory");
  std::shared_ptr<void> pinned(windows.base, [mapping = windows.mapping](void* base) mutable {
    cudaHostUnregister(base);
    mapping.reset();  // The weak pointer keeps this deleter.
  });
  void* seen = nullptr;
  CudaDriver::check(cudaHostGetDevicePointer(&seen, windows.base, 0), "map host memory");
  if (seen != windows.base) raise(ErrorCode::kSystem, "this GPU cannot read host memory at the host's addresses");
  all[windows.base] = pinned;
  return pinned;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Device device) : device_(device) {
    int devices = 0;
    CudaDriver::check(cudaGetDeviceCount(&devices), "find a GPU");
    require(device < devices, "device is cuda:{}, but there are {} GPUs", device, devices);
    const OnDevice scope(device_);
    CudaDriver::check(cudaGetDeviceProperties(&properties_, device_), "describe the GPU");
    require(properties_.major >= kOldestMajor, "{} has compute capability {}.{}; {}.0 or later is needed",
            &properties_.name[0], properties_.major, properties_.minor, kOldestMajor);

    void* report = nullptr;
    CudaDriver::check(cudaHostAlloc(&report, sizeof(Report), cudaHostAllocMapped | cudaHostAllocPortable),
                      "pin host memory");
    report_ = {new (report) Report{}, cudaFreeHost};
    cudaEvent_t event = nullptr;
    CudaDriver::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    handover_ = {event, cudaEventDestroy};
    cudaStream_t stream = nullptr;
    CudaDriver::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    aside_ = {stream, cudaStreamDestroy};

    // This also loads the kernels now: loading one later could wait for another that is waiting for a peer.
    for (const auto kernel :
         {cuda::dispatch_kernel, cuda::combine_kernel, cuda::decode_dispatch_kernel, cuda::decode_combine_kernel}) {
      prepare_variants(kernel);
    }
    prepare(cuda::barrier_kernel());
    prepare(cuda::count_kernel());
    prepare(cuda::map_kernel());
  }

  CudaBackend(const CudaBackend&) = delete;
  CudaBackend(CudaBackend&&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  CudaBackend& operator=(CudaBackend&&) = delete;

  ~CudaBackend() override {
    release_when_idle(device_, [&] { windows_ = {}; });
  }

  Windows share(const Group& group, const std::vector<int>& nodes, size_t bytes) override {
    const OnDevice scope(device_);
    Windows windows;
    within_node(group, nodes,
                [&](const Group& node) { windows = map_cuda_windows(node, device_, bytes, node.size < group.size); });
    return windows;
  }

  Windows share_storage(const Group& group, const std::vector<int>& nodes, size_t bytes, bool on_host) override {
    const OnDevice scope(device_);
    Windows windows;
    if (on_host) {
      within_node(group, nodes, [&](const Group& node) {
        windows = map_host_windows(node, bytes);
        together(node, [&] { windows.mapping = pin(windows, windows.stride * node.size); });
      });
    } else {
      windows = share(group, nodes, bytes);
    }
    // Unlike cudaFree, unmapping does not wait for the caller's queued kernels.
    windows.mapping = {windows.base, [device = device_, mapping = windows.mapping](void* /*base*/) mutable {
                         release_when_idle(device, [&] { mapping.reset(); });
                       }};
    return windows;
  }

  void keep(Windows windows) override { windows_ = std::move(windows); }

  Capabilities capabilities(const Group& group) override {
    const OnDevice scope(device_);
    const auto same_gpu = [&](const cudaUUID_t& other) {
      return std::memcmp(&other, &properties_.uuid, sizeof(other)) == 0;
    };
    const int sharers = std::max(1, static_cast<int>(std::ranges::count_if(gather(group, properties_.uuid), same_gpu)));
    // A block fills an SM, and every sharer's blocks must be resident at once.
    const int most = std::max(1, properties_.multiProcessorCount / sharers);
    return {.default_channels = std::min(most, 32),
            .max_channels = most,
            .scratch_bytes = scratch_limit(),
            .round_bytes = (4 << 20) / sharers,
            .most_channel_round_bytes = 128 << 10,
            .streaming_pieces = cuda::kStreamingPieces,
            .decode_pieces = cuda::kDecodePieces};
  }

  std::shared_ptr<net::Gpu> prepare_crossing() override {
    const OnDevice scope(device_);
    prepare_variants(cuda::crossing_dispatch_kernel);
    prepare_variants(cuda::crossing_combine_kernel);
    prepare(cuda::crossing_barrier_kernel());
    return cuda::make_proxy_access(device_);
  }

  void prepare_transfers(Task task, bool crossing) override {
    const OnDevice scope(device_);
    prepare(cuda::transfer_kernel(Task::kMeet, {}, crossing));
    prepare_variants([&](KernelVariant variant) { return cuda::transfer_kernel(task, variant, crossing); });
  }

  [[nodiscard]] const Windows& windows() const override { return windows_; }
  [[nodiscard]] Report* report() const override { return report_.get(); }

  [[nodiscard]] bool decodes(const RoutedCall& call, int experts, int64_t max_tokens) const override {
    const Geometry& geometry = call.geometry;
    const int ranks = call.ranks.value;
    if (max_tokens == 0 || ranks * max_tokens > cuda::kDecodeTokens) return false;
    const int slice = geometry.slice_length(static_cast<int>(max_tokens));
    const int routes = slice * ranks * call.topk.value;
    constexpr int kLanes = 32;
    return geometry.holds(static_cast<int>(max_tokens)) && slice <= cuda::kDecodeSlice &&
           slice * call.topk.value <= cuda::kDecodeChoices && routes <= cuda::kDecodeRoutes &&
           routes * geometry.channels.value <= call.window.tagged_words - geometry.mailboxes &&
           ranks <= cuda::kPlanningWarps && call.topk.value <= kLanes && experts <= cuda::kDecodeExperts &&
           divide_up(experts, ranks) < cuda::kPlanningWarps * kLanes;
  }

  void launch(const Call& call, Stream stream) override {
    launch_in_order({cuda::barrier_kernel(), cuda::kBlockThreads, call.scratch_bytes}, call, stream);
  }
  void launch(const DispatchCall& call, Stream stream) override {
    const Kernel streaming{cuda::dispatch_kernel(call.variant()), cuda::kBlockThreads, call.scratch_bytes};
    if (!call.decode) return launch_in_order(streaming, call, stream);
    const Kernel pulling = decode(cuda::decode_dispatch_kernel(call.variant()));
    if (call.zero == Zero::kNone || !call.runs(kReceive)) return launch_in_order(pulling, call, stream);
    // Signals vouch for the zeros too, so the second launch raises them.
    DispatchCall part = call;
    part.signals = nullptr;
    launch_in_order(pulling, part, stream);
    part.signals = call.signals;
    part.steps = kClear;
    launch_in_order(streaming, part, stream);
  }
  void launch(const CombineCall& call, Stream stream) override {
    const Kernel streaming{cuda::combine_kernel(call.variant()), cuda::kBlockThreads, call.scratch_bytes};
    launch_in_order(call.decode ? decode(cuda::decode_combine_kernel(call.variant())) : streaming, call, stream);
  }
  void launch(const CountCall& call, Stream stream) override {
    const OnDevice scope(device_);
    launch_kernel({cuda::count_kernel(), cuda::kBlockThreads, call.scratch_bytes}, call, stream);
  }
  void launch(const MapCall& call, Stream stream) override {
    launch_in_order({cuda::map_kernel(), cuda::kBlockThreads, call.scratch_bytes}, call, stream);
  }
  void launch(const TransferCall& call, Stream stream) override {
    launch_in_order({cuda::transfer_kernel(call.task, call.variant(), false), cuda::kBlockThreads, call.scratch_bytes},
                    call, stream);
  }
  void launch(const Crossed<Call>& call, Stream stream) override {
    cross(cuda::crossing_barrier_kernel(), call, stream);
  }
  void launch(const Crossed<DispatchCall>& call, Stream stream) override {
    cross(cuda::crossing_dispatch_kernel(call.variant()), call, stream);
  }
  void launch(const Crossed<CombineCall>& call, Stream stream) override {
    cross(cuda::crossing_combine_kernel(call.variant()), call, stream);
  }
  void launch(const Crossed<TransferCall>& call, Stream stream) override {
    cross(cuda::transfer_kernel(call.task, call.variant(), true), call, stream);
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes, Stream stream) override {
    const OnDevice scope(device_);
    take_turn(stream);
    CudaDriver::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "start a copy");
  }

  void allocate(Tensor& tensor, Stream stream) override {
    const OnDevice scope(device_);
    CudaDriver::check(cudaMallocAsync(&tensor.data, std::max<int64_t>(tensor.extent_bytes(), 1), native(stream)),
                      "allocate an output");
    tensor.owner = {tensor.data, [stream](void* data) { cudaFreeAsync(data, native(stream)); }};
  }

  [[nodiscard]] bool capturing(Stream stream) const override {
    const OnDevice scope(device_);
    return capture_of(stream) != 0;
  }

  [[nodiscard]] bool busy(std::optional<Stream> stream) const override {
    const OnDevice scope(device_);
    const auto running = [](Stream any) {
      const cudaError_t status = cudaStreamQuery(native(any));
      if (status != cudaErrorNotReady) CudaDriver::check(status, "run a kernel");
      return status == cudaErrorNotReady;
    };
    return running(eager_.stream) || (stream && running(*stream));
  }

  void synchronize_device() override {
    const OnDevice scope(device_);
    CudaDriver::check(cudaDeviceSynchronize(), "wait for the GPU");
  }

  void read(void* to, const void* from, size_t bytes) override {
    const OnDevice scope(device_);
    CudaDriver::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, native(eager_.stream)),
                      "read the window");
    CudaDriver::check(cudaStreamSynchronize(native(eager_.stream)), "read the window");
  }

  void write(void* to, const void* from, size_t bytes) override {
    const OnDevice scope(device_);
    CudaDriver::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread), "fill the window");
    CudaDriver::check(cudaStreamSynchronize(cudaStreamPerThread), "fill the window");
  }

 private:
  [[nodiscard]] int scratch_limit() const {
    return static_cast<int>(properties_.sharedMemPerBlockOptin) - cuda::kStaticSharedBytes;
  }

  void prepare(const void* kernel) const {
    CudaDriver::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, scratch_limit()),
                      "load a kernel");
  }

  template <class KernelOf>
  void prepare_variants(KernelOf kernel_of) const {
    for (KernelVariant variant : cuda::kVariants) {
      const void* untimed = kernel_of(variant);
      prepare(untimed);
      variant.times_waits = true;
      if (kernel_of(variant) != untimed) prepare(kernel_of(variant));
    }
  }

  template <class AnyCall>
  void cross(const void* kernel, const Crossed<AnyCall>& call, Stream stream) {
    launch_in_order({kernel, cuda::kCrossingThreads, call.scratch_bytes}, call, stream);
  }

  /// The id of the capture that the stream is in, or zero.
  [[nodiscard]] static uint64_t capture_of(Stream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    // The default stream cannot be captured, and asking about it is an error while another stream is.
    if (stream != nullptr)
      CudaDriver::check(cudaStreamGetCaptureInfo(native(stream), &status, &id), "inspect a stream");
    return status == cudaStreamCaptureStatusActive ? id : 0;
  }

  template <class AnyCall>
  void launch_in_order(Kernel kernel, const AnyCall& call, Stream stream) {
    const OnDevice scope(device_);
    if (call.runs(kInterrupt)) return launch_kernel(kernel, call, aside_.get());
    take_turn(stream);
    launch_kernel(kernel, call, stream);
  }

  void take_turn(Stream stream) {
    // A graph cannot wait for work outside it, so captured calls are ordered apart: whoever replays it orders it.
    const uint64_t capture = capture_of(stream);
    LastCall& last = capture == 0 ? eager_ : captured_;
    if (last.stream != stream && last.capture == capture && capture_of(last.stream) == capture) {
      CudaDriver::check(cudaEventRecord(handover_.get(), native(last.stream)), "mark the last call's stream");
      CudaDriver::check(cudaStreamWaitEvent(native(stream), handover_.get(), 0), "wait for the last call's stream");
    }
    last = {stream, capture};
  }

  template <class AnyCall>
  void launch_kernel(Kernel kernel, const AnyCall& call, Stream stream) const {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;  // NOLINT(*-union-access)
    const cudaLaunchConfig_t config{.gridDim = dim3(call.geometry.channels.value),
                                    .blockDim = dim3(kernel.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(kernel.scratch_bytes),
                                    .stream = native(stream),
                                    .attrs = &early,
                                    .numAttrs = properties_.major >= kFirstMajorWithEarlyLaunch ? 1U : 0U};
    void* argument = const_cast<AnyCall*>(&call);  // NOLINT(*-const-cast): it is only copied.
    CudaDriver::check(cudaLaunchKernelExC(&config, kernel.function, &argument), "launch a kernel");
  }

  Device device_;
  cudaDeviceProp properties_{};
  std::shared_ptr<Report> report_;
  std::shared_ptr<CUevent_st> handover_;
  std::shared_ptr<CUstream_st> aside_;
  Windows windows_;
  LastCall eager_;
  LastCall captured_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(Device device) { return std::make_unique<CudaBackend>(device); }

}  // namespace expertway
