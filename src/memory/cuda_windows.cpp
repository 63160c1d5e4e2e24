// Each rank allocates its window with the virtual memory API, whose mappings survive the exporter's death.
#include <algorithm>

#include "core/collective.hpp"
#include "core/portable.hpp"
#include "memory/cuda_driver.hpp"
#include "memory/descriptors.hpp"
#include "memory/node.hpp"
#include "memory/windows.hpp"

namespace expertway {
namespace {

const CudaDriver& driver() { return CudaDriver::get(); }

/// A reference to physical memory. A mapping holds a reference of its own.
struct Allocation {
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    if (held) release(handle);
  }

  decltype(CudaDriver::release) release = driver().release;
  CUmemGenericAllocationHandle handle = 0;
  bool held = false;
};

/// A range of addresses that windows are appended to.
class Mapping {
 public:
  Mapping(Device device, size_t stride, int ranks) : device_(device), stride_(stride), ranks_(ranks) {
    CudaDriver::check(driver_.reserve_addresses(&base_, stride * ranks, 0, 0, 0), "reserve addresses for the windows");
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  // Results are ignored: at process exit the driver may have shut down, and freed everything, already.
  ~Mapping() {
    for (int rank = 0; rank < mapped_; ++rank) driver_.unmap(address(rank), stride_);
    driver_.free_addresses(base_, stride_ * ranks_);
  }

  CUresult append(const Allocation& allocation) {
    const CUdeviceptr next = address(mapped_);
    if (const CUresult result = driver_.map(next, stride_, 0, allocation.handle, 0); result != CUDA_SUCCESS) {
      return result;
    }
    ++mapped_;
    CUmemAccessDesc access{};
    access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    access.location.id = device_;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return driver_.set_access(next, stride_, &access, 1);
  }

  [[nodiscard]] std::byte* window(int rank) const { return bits_as<std::byte*>(address(rank)); }

 private:
  [[nodiscard]] CUdeviceptr address(int rank) const { return base_ + (rank * stride_); }

  const CudaDriver& driver_ = driver();
  Device device_;
  size_t stride_;
  int ranks_;
  int mapped_ = 0;
  CUdeviceptr base_ = 0;
};

bool supports_fabric(Device device) {
  int supported = 0;  // A driver that does not know the attribute leaves it so.
  driver().device_attribute(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, device);
  return supported != 0;
}

/// Collective. Throws if the ranks cannot share memory at all.
CUmemAllocationHandleType choose_handle_type(const Group& group, Device device) {
  bool has_fabric = false;
  together(group, [&] {
    CudaDriver::check(cudaSetDevice(device), fmt::format("use CUDA device {}", device));  // Creates the context.
    has_fabric = supports_fabric(device);
  });
  const std::vector<Place> places = gather_places(group);
  require_one_node(places, /*fabric=*/std::ranges::min(gather<int>(group, has_fabric ? 1 : 0)) == 1);
  if (group.size == 1) return CU_MEM_HANDLE_TYPE_NONE;
  const bool one_host = std::ranges::all_of(places, [&](const Place& place) { return place.same_host(places[0]); });
  return one_host ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_FABRIC;
}

void allocate(Allocation& allocation, const CUmemAllocationProp& properties, size_t bytes) {
  const CUresult result = driver().create(&allocation.handle, bytes, &properties, 0);
  allocation.held = result == CUDA_SUCCESS;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    size_t free = 0;
    size_t total = 0;
    CudaDriver::check(cudaMemGetInfo(&free, &total), "ask for the free GPU memory");
    raise(ErrorCode::kSystem, "out of GPU memory: the window needs {} bytes, and {} are free on device {}", bytes, free,
          properties.location.id);
  }
  CudaDriver::check(result, properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC
                                ? "allocate a window for ranks on other hosts, which need multi-node NVLink and an "
                                  "IMEX channel, or else a value of EXPERTWAY_NODE for each host"
                                : "allocate the window");
}

/// Every rank's window, in a form that this process can import.
class Exports {
 public:
  /// Collective.
  Exports(const Group& group, const Allocation& mine, CUmemAllocationHandleType type) : type_(type) {
    if (type == CU_MEM_HANDLE_TYPE_NONE) return;
    const auto export_to = [&](void* shareable) {
      CudaDriver::check(driver().export_handle(shareable, mine.handle, type, 0), "export the window");
    };
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      CUmemFabricHandle handle{};
      together(group, [&] { export_to(&handle); });
      fabric_handles_ = gather(group, handle);
    } else {
      Descriptor descriptor;
      together(group, [&] {
        int number = -1;
        export_to(&number);
        descriptor = Descriptor(number);
      });
      descriptors_ = gather_descriptors(group, std::move(descriptor));
    }
  }

  CUresult map_peer(int peer, Mapping& mapping) {
    // The driver takes a fabric handle by address, but a descriptor by value.
    void* shareable = type_ == CU_MEM_HANDLE_TYPE_FABRIC ? &fabric_handles_.at(peer)
                                                         : bits_as<void*>(intptr_t{descriptors_.at(peer).number()});
    Allocation imported;
    const CUresult result = driver().import_handle(&imported.handle, shareable, type_);
    imported.held = result == CUDA_SUCCESS;
    return imported.held ? mapping.append(imported) : result;
  }

 private:
  CUmemAllocationHandleType type_;
  std::vector<CUmemFabricHandle> fabric_handles_;
  std::vector<Descriptor> descriptors_;
};

// On a stream of its own, so as not to wait for the caller's kernels.
void zero(std::byte* window, size_t bytes) {
  cudaStream_t stream = nullptr;
  CudaDriver::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(stream, &cudaStreamDestroy);
  CudaDriver::check(cudaMemsetAsync(window, 0, bytes, stream), "zero the window");
  CudaDriver::check(cudaStreamSynchronize(stream), "zero the window");
}

}  // namespace

Windows map_cuda_windows(const Group& group, Device device, size_t bytes, bool for_nic) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  properties.requestedHandleTypes = choose_handle_type(group, device);
  if (for_nic && driver().reachable_by_nic(device)) properties.allocFlags.gpuDirectRDMACapable = 1;

  size_t granularity = 0;
  together(group, [&] {
    CudaDriver::check(driver().granularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                      "ask for the GPU's page size");
  });
  const size_t stride = std::ranges::max(gather(group, round_up(bytes, granularity)));

  Allocation mine;
  together(group, [&] { allocate(mine, properties, stride); });
  Exports exports(group, mine, properties.requestedHandleTypes);

  std::shared_ptr<Mapping> mapping;
  together(group, [&] {
    mapping = std::make_shared<Mapping>(device, stride, group.size);
    for (int peer = 0; peer < group.size; ++peer) {
      if (peer == group.rank) {
        CudaDriver::check(mapping->append(mine), "map the window");
      } else if (const CUresult result = exports.map_peer(peer, *mapping); result != CUDA_SUCCESS) {
        raise_unreachable(
            group.rank, peer,
            fmt::format("their GPUs need peer access, and the driver says \"{}\"", CudaDriver::describe(result)));
      }
    }
    zero(mapping->window(group.rank), stride);
  });
  return {mapping->window(0), stride, mapping};
}

}  // namespace expertway
