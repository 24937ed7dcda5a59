// cuBLAS. A product is a closed kernel, which also writes to its workspace.
#include <algorithm>
#include <cstring>

#include "mock.h"
using namespace mock;

struct Handle {
  cudaStream_t stream;
  void *workspace;
  size_t workspace_bytes;
};

// Once freed, the workspace is either unmapped or part of some tensor, which gets NaNs.
static int product(Handle on, const char *name) {
  if (!state.computing || !on.workspace_bytes) return submit_closed(on.stream, name);
  return submit_closed(on.stream, name, [=] {
    if (memory_type(on.workspace) != cudaMemoryTypeDevice)
      return fault(std::string(name) + " faulted on a workspace that was freed");
    memset(on.workspace, 0xff, std::min<size_t>(on.workspace_bytes, 4096));
    return true;
  });
}

EXPORT cublasCreate_v2(Handle **handle) {
  *handle = new Handle{};
  return forbid_in_capture("cublasCreate");
}

// As in cuBLAS, this also goes back to the library's own workspace.
EXPORT cublasSetStream_v2(Handle *handle, cudaStream_t stream) {
  return *handle = {stream}, 0;
}

EXPORT cublasSetWorkspace_v2(Handle *handle, void *workspace, size_t bytes) {
  return *handle = {handle->stream, workspace, bytes}, 0;
}

#define PRODUCT(name) \
  EXPORT name(Handle *handle) { return product(*handle, #name); }
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasSgemv_v2)

using Any = void *;

EXPORT cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any,
                      void *workspace, size_t bytes, cudaStream_t stream) {
  return product({stream, workspace, bytes}, "cublasLtMatmul");
}

EXPORT cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any results,
                                      int *found) {
  const size_t result_bytes = 96;  // Of a cublasLtMatmulHeuristicResult_t.
  memset(results, 0, result_bytes);
  return *found = 1, 0;
}
