// CUDA's error state, and the log of misuses that the tests read.
#include <cstdio>
#include <utility>

#include "mock.h"

namespace mock {

State state = {.launch_seconds = 3e-6};
std::recursive_mutex mutex;
cudaError_t sticky_error;
static thread_local cudaError_t last_error;
static std::string violations, last_violation = "no error";

cudaError_t fail(cudaError_t code, const std::string &why) {
  LOCKED;
  fprintf(stderr, "[mock GPU] %s\n", why.c_str());
  violations += why + "\n";
  if (!sticky_error) last_violation = why;
  return last_error = code;
}

bool fault(const std::string &why) {
  LOCKED;
  sticky_error = fail(cudaErrorIllegalAddress, why);
  return false;
}

}  // namespace mock
using namespace mock;

cudaError_t cudaPeekAtLastError() { return sticky_error ? sticky_error : last_error; }
cudaError_t cudaGetLastError() {
  return sticky_error ? sticky_error : std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t code) {
  return code == cudaErrorMemoryAllocation ? "out of memory" : last_violation.c_str();
}
const char *cudaGetErrorName(cudaError_t code) { return cudaGetErrorString(code); }

CUresult cuGetErrorString(CUresult code, const char **text) {
  *text = cudaGetErrorString(cudaError_t(code));
  return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult code, const char **text) {
  return cuGetErrorString(code, text);
}

extern "C" State *mock_state() { return &state; }
extern "C" void mock_violation(const char *why) { fail(cudaSuccess, why); }
extern "C" void mock_fault(const char *why) { fault(why); }

extern "C" const char *mock_take_violations() {
  LOCKED;
  static std::string taken;
  return (taken = std::exchange(violations, "")).c_str();
}

// Every CUDA function that the mock does not define ends here.
EXPORT mock_unimplemented(const char *name) {
  return fail(cudaErrorNotSupported, std::string(name) + " is not implemented");
}
