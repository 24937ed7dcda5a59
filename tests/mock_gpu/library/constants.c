// Calls that need no behaviour. Without CUDA's headers, since only the names count.
#include <stddef.h>

#define SUCCEEDS(name) \
  int name(void) { return 0; }
#define WRITES_FIRST(name, type, value) \
  int name(type *out) { return *out = value, 0; }
#define WRITES_SECOND(name, type, value) \
  int name(void *first, type *out) { return *out = value, 0; }

enum { VERSION = 13000, HANDLE = 0xc0 };

SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetFlags)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamDestroy)
WRITES_FIRST(cuCtxGetCurrent, long, HANDLE)
WRITES_FIRST(cuCtxGetDevice, int, 0)
WRITES_FIRST(cuCtxGetFlags, unsigned, 0)
WRITES_FIRST(cuCtxGetLimit, size_t, 1 << 20)
WRITES_FIRST(cuDeviceGet, int, 0)
WRITES_FIRST(cuDeviceGetCount, int, 1)
WRITES_FIRST(cuDevicePrimaryCtxRetain, long, HANDLE)
WRITES_FIRST(cuDriverGetVersion, int, VERSION)
WRITES_FIRST(cuMemGetAllocationGranularity, size_t, 2 << 20)
WRITES_FIRST(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
WRITES_FIRST(cuOccupancyMaxActiveClusters, int, 16)
WRITES_FIRST(cudaDeviceCanAccessPeer, int, 0)
WRITES_FIRST(cudaDriverGetVersion, int, VERSION)
WRITES_FIRST(cudaGetDevice, int, 0)
WRITES_FIRST(cudaGetDeviceCount, int, 1)
WRITES_FIRST(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
WRITES_FIRST(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
WRITES_FIRST(cudaOccupancyMaxActiveClusters, int, 16)
WRITES_FIRST(cudaRuntimeGetVersion, int, VERSION)
WRITES_SECOND(cudaStreamGetPriority, int, 0)

SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetMathMode)
WRITES_FIRST(cublasLtCreate, long, HANDLE)
WRITES_FIRST(cublasLtMatmulDescCreate, long, HANDLE)
WRITES_FIRST(cublasLtMatmulPreferenceCreate, long, HANDLE)
WRITES_FIRST(cublasLtMatrixLayoutCreate, long, HANDLE)
WRITES_SECOND(cublasGetMathMode, int, 0)
WRITES_SECOND(cublasGetPointerMode_v2, int, 0)
size_t cublasLtGetVersion(void) { return 130101; }

SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
WRITES_FIRST(nvmlDeviceGetCount_v2, int, 1)
WRITES_SECOND(nvmlDeviceGetHandleByIndex_v2, long, HANDLE)
WRITES_SECOND(nvmlDeviceGetIndex, int, 0)

// The driver's private tables, which the profiler asks for and can do without.
int cuGetExportTable(void) { return 801; }
