// The driver's virtual memory calls. They are looked up at run time, so the library loads where there is no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "core/require.hpp"

namespace expertway {

class CudaDriver {
 public:
  static const CudaDriver& get() {
    static const CudaDriver driver;
    return driver;
  }

  static void check(cudaError_t result, std::string_view action) {
    if (result == cudaSuccess) return;
    cudaGetLastError();  // Otherwise the next launch would report it again.
    raise(ErrorCode::kSystem, "could not {}: {}", action, cudaGetErrorString(result));
  }
  static void check(CUresult result, std::string_view action) {
    if (result != CUDA_SUCCESS) raise(ErrorCode::kSystem, "could not {}: {}", action, describe(result));
  }
  static std::string describe(CUresult result) {
    const char* text = nullptr;
    get().error_string(result, &text);
    return text != nullptr ? text : fmt::format("CUDA error {}", static_cast<int>(result));
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is a name being declared.
#define EXPERTWAY_DRIVER_CALL(member, symbol) decltype(&(symbol)) member = find<decltype(&(symbol))>(#symbol)
  EXPERTWAY_DRIVER_CALL(error_string, cuGetErrorString);
  EXPERTWAY_DRIVER_CALL(device_attribute, cuDeviceGetAttribute);
  EXPERTWAY_DRIVER_CALL(granularity, cuMemGetAllocationGranularity);
  EXPERTWAY_DRIVER_CALL(create, cuMemCreate);
  EXPERTWAY_DRIVER_CALL(release, cuMemRelease);
  EXPERTWAY_DRIVER_CALL(export_handle, cuMemExportToShareableHandle);
  EXPERTWAY_DRIVER_CALL(import_handle, cuMemImportFromShareableHandle);
  EXPERTWAY_DRIVER_CALL(reserve_addresses, cuMemAddressReserve);
  EXPERTWAY_DRIVER_CALL(free_addresses, cuMemAddressFree);
  EXPERTWAY_DRIVER_CALL(map, cuMemMap);
  EXPERTWAY_DRIVER_CALL(unmap, cuMemUnmap);
  EXPERTWAY_DRIVER_CALL(set_access, cuMemSetAccess);
#undef EXPERTWAY_DRIVER_CALL

  /// Whether a NIC can reach memory that was allocated for it through these calls.
  [[nodiscard]] bool reachable_by_nic(int device) const {
    int supported = 0;
    device_attribute(&supported, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device);
    return supported != 0;
  }

  template <class Function>
  static Function find(const char* symbol) {
    constexpr unsigned kInterfaceVersion = 12000;
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(symbol, &function, kInterfaceVersion, cudaEnableDefault, nullptr),
          "load the CUDA driver");
    if (function == nullptr) raise(ErrorCode::kSystem, "the CUDA driver has no {}", symbol);
    return reinterpret_cast<Function>(function);
  }
};

}  // namespace expertway
