// cuBLAS. A handle holds only its stream, and a product is a closed kernel.
#include <cstring>

#include "mock.h"
using namespace mock;

EXPORT cublasCreate_v2(cudaStream_t **handle) {
  *handle = new cudaStream_t{};
  return forbid_in_capture("cublasCreate");
}

EXPORT cublasSetStream_v2(cudaStream_t *handle, cudaStream_t stream) {
  return *handle = stream, 0;
}

#define PRODUCT(name) \
  EXPORT name(cudaStream_t *handle) { return submit_closed(*handle, #name); }
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasSgemv_v2)

using Any = void *;

EXPORT cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any,
                      size_t, cudaStream_t stream) {
  return submit_closed(stream, "cublasLtMatmul");
}

EXPORT cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any results,
                                      int *found) {
  const size_t result_bytes = 96;  // Of a cublasLtMatmulHeuristicResult_t.
  memset(results, 0, result_bytes);
  return *found = 1, 0;
}
