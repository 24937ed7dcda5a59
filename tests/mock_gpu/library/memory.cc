// Device memory is anonymous pages, which cost nothing until they are touched.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "streams.h"

namespace mock {

struct Region {
  size_t size;
  cudaMemoryType type;
};
static std::map<const char *, Region> regions;
static size_t used = size_t(500) << 20;  // A context takes about this much.
static const size_t PAGE = 4096, GRANULE = 2 << 20;
bool context_active;

size_t used_bytes() { return used; }

cudaMemoryType memory_type(const void *address) {
  LOCKED;
  auto after = regions.upper_bound((const char *)address);
  if (after == regions.begin()) return cudaMemoryTypeUnregistered;
  auto [start, region] = *--after;
  return address < start + region.size ? region.type : cudaMemoryTypeUnregistered;
}

static char *round_up(const char *address, size_t unit) {
  return (char *)((uintptr_t(address) + unit - 1) / unit * unit);
}

static void *allocate(size_t size, cudaMemoryType type, int protection) {
  LOCKED;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  size_t mapped = size_t(round_up((char *)size + 1, PAGE)) + GRANULE;
  char *base = (char *)mmap(nullptr, mapped, protection, flags, -1, 0);
  char *start = round_up(base, GRANULE), *end = start + mapped - GRANULE;
  munmap(base, start - base);
  munmap(end, base + mapped - end);
  regions[start] = {size, type};
  context_active = true;
  return start;
}

static size_t release(void *address) {
  LOCKED;
  auto entry = regions.extract((char *)address);
  if (!entry) return 0;
  munmap(address, entry.mapped().size + 1);
  return entry.mapped().size;
}

static bool charge(size_t size) {
  LOCKED;
  if (used + size > total_bytes) return false;
  return used += size, true;
}

// Dropping the pages keeps a zeroed KV cache from becoming resident.
static void fill(char *start, int value, size_t size) {
  if (value || size < GRANULE) return void(memset(start, value, size));
  char *first = round_up(start, PAGE), *last = round_up(start + size, PAGE) - PAGE;
  memset(start, 0, first - start);
  madvise(first, last - first, MADV_DONTNEED);
  memset(last, 0, start + size - last);
}

}  // namespace mock
using namespace mock;

cudaError_t cudaMalloc(void **address, size_t size) {
  if (auto error = forbid_in_capture("cudaMalloc")) return error;
  if (sticky_error) return sticky_error;
  if (!charge(size)) return cudaErrorMemoryAllocation;
  *address = allocate(size, cudaMemoryTypeDevice, PROT_READ | PROT_WRITE);
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  if (auto error = forbid_in_capture("cudaFree")) return error;
  context_active = true;
  if (!capture_id()) synchronize_device();
  used -= release(address);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
  if (auto error = forbid_in_capture("cudaHostAlloc")) return error;
  *address = allocate(size, cudaMemoryTypeHost, PROT_READ | PROT_WRITE);
  return cudaSuccess;
}
cudaError_t cudaMallocHost(void **address, size_t size) {
  return cudaHostAlloc(address, size, 0);
}
cudaError_t cudaFreeHost(void *address) {
  if (auto error = synchronize_device()) return error;
  release(address);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *address, size_t size, unsigned) {
  LOCKED;
  regions[(char *)address] = {size, cudaMemoryTypeHost};
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void *address) {
  LOCKED;
  regions.erase((char *)address);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) {
  *device = host;
  return memory_type(host) ? cudaSuccess : fail(cudaErrorInvalidValue, "not pinned");
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *total = total_bytes, *free = total_bytes - used;
  context_active = true;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *about, const void *address) {
  *about = {.type = memory_type(address)};
  if (about->type) about->devicePointer = (void *)address;
  if (about->type != cudaMemoryTypeDevice) about->hostPointer = (void *)address;
  return cudaSuccess;
}

// Triton's launchers refuse CPU tensors by this.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return CUresult(fail(cudaErrorNotSupported, "that pointer attribute is unknown"));
  *(CUdeviceptr *)out = address;
  return memory_type((void *)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// The extensible KV cache and sleep mode. Touching an unmapped part faults, as on a GPU.
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  *address = CUdeviceptr(allocate(size, cudaMemoryTypeDevice, PROT_NONE));
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  release((void *)address);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *, unsigned long long) {
  *handle = size;
  return charge(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle size) {
  used -= size;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  return CUresult(mprotect((void *)address, size, PROT_READ | PROT_WRITE) != 0);
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  madvise((void *)address, size, MADV_DONTNEED);
  return CUresult(mprotect((void *)address, size, PROT_NONE) != 0);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from,
                              size_t from_pitch, size_t width, size_t height,
                              cudaMemcpyKind, cudaStream_t stream) {
  Node node{Node::copy, "a copy"};
  if (state.computing || width * height < GRANULE)
    node.run = [=] {
      for (size_t row = 0; row < height; row++)
        memmove((char *)to + row * to_pitch, (char *)from + row * from_pitch, width);
      return true;
    };
  if (memory_type(to) != cudaMemoryTypeDevice) node.bytes_to_host = width * height;
  if (memory_type(from) != cudaMemoryTypeDevice) node.bytes_from_host = width * height;
  bool pageable = width && !(memory_type(to) && memory_type(from));
  if (pageable && stream_of(stream)->capturing)
    return void_capture("a copy of pageable memory was captured");
  if (auto error = submit(stream, node)) return error;
  // The caller may reuse pageable memory as soon as this returns.
  return pageable && (state.late || !memory_type(to)) ? synchronize(stream) : cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, 0, from, 0, size, 1, kind, stream);
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  if (auto error = cudaMemcpyAsync(to, from, size, kind, nullptr)) return error;
  return synchronize(nullptr);
}
#undef cuMemcpyBatchAsync  // vLLM asks for the first version.
EXPORT cuMemcpyBatchAsync(void **to, void **from, size_t *sizes, size_t count, void *,
                          size_t *, size_t, size_t *, cudaStream_t stream) {
  for (size_t i = 0; i < count; i++)
    if (auto error = cudaMemcpyAsync(to[i], from[i], sizes[i], cudaMemcpyDefault, stream))
      return error;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  auto run = [=] { return fill((char *)to, value, size), true; };
  return submit(stream, {Node::copy, "a memset", run});
}
cudaError_t cudaMemset(void *to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

extern "C" void mock_zero(char *start, size_t size) { fill(start, 0, size); }
