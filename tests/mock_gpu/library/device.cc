// The card's description: an H100.
#include <dlfcn.h>

#include <cstring>
#include <map>

#include "mock.h"

namespace mock {

const char *const device_name = "NVIDIA H100 80GB HBM3 (mock)";
const size_t total_bytes = size_t(81559) << 20;

int attribute(int which) {
  static const std::map<int, int> values = {
      {cudaDevAttrComputeCapabilityMajor, 9},
      // Kernels that fill every multiprocessor are slow to compute.
      {cudaDevAttrMultiProcessorCount, getenv("MOCK_GPU_TIMED") ? 132 : 2},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 232448},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 233472},
      {cudaDevAttrReservedSharedMemoryPerBlock, 1024},
      {cudaDevAttrTotalConstantMemory, 65536},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMemoryClockRate, 2619000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrCanMapHostMemory, 1},
      {cudaDevAttrCanUseHostPointerForRegisteredMem, 1},
      {cudaDevAttrClusterLaunch, 1},
      {cudaDevAttrConcurrentKernels, 1},
      {cudaDevAttrCooperativeLaunch, 1},
      {cudaDevAttrMemoryPoolsSupported, 1},
      {cudaDevAttrUnifiedAddressing, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
  };
  auto found = values.find(which);
  return found == values.end() ? 0 : found->second;
}

}  // namespace mock
using namespace mock;

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int) {
  *card = {};
  strcpy(card->name, device_name);
  card->totalGlobalMem = total_bytes;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor =
      attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  card->canMapHostMemory = card->unifiedAddressing = card->concurrentKernels = 1;
  card->cooperativeLaunch = card->clusterLaunch = 1;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) {
  *flags = 0;
  *active = context_active;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// Libraries ask for driver functions by their plain names, and expect the newest.
static void *driver_function(const std::string &name) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  // The later versions of these two take other arguments.
  if (name.rfind("cuCtx", 0) != 0 && name != "cuMemcpyBatchAsync")
    for (const char *version : {"_v3", "_v2"})
      if (void *function = dlsym(self, (name + version).c_str())) return function;
  return dlsym(self, name.c_str());
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *missing) {
  *function = driver_function(name);
  if (missing) *missing = cudaDriverEntryPointQueryResult(!*function);
  return cudaSuccess;
}

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *missing) {
  *function = driver_function(name);
  if (missing) *missing = CUdriverProcAddressQueryResult(!*function);
  return CUDA_SUCCESS;
}

EXPORT nvmlDeviceGetCudaComputeCapability(void *, int *major, int *minor) {
  *major = attribute(cudaDevAttrComputeCapabilityMajor);
  *minor = 0;
  return 0;
}

EXPORT nvmlDeviceGetName(void *, char *name, unsigned size) {
  strncpy(name, device_name, size);
  return 0;
}

EXPORT nvmlDeviceGetUUID(void *, char *uuid, unsigned size) {
  strncpy(uuid, "GPU-00000000-0000-0000-0000-000000000000", size);
  return 0;
}

EXPORT nvmlDeviceGetMemoryInfo(void *, size_t *total_free_used) {
  total_free_used[0] = total_bytes;
  total_free_used[1] = total_bytes - used_bytes();
  total_free_used[2] = used_bytes();
  return 0;
}

extern "C" const char *nvmlErrorString(int) { return "not supported by the mock GPU"; }
