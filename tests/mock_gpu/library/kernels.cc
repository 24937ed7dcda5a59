// Kernel launches. Triton's kernels run their PTX; closed ones need a twin in Python.
#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <unordered_map>
#include <vector>

#include "mock.h"
using namespace mock;

// Returns the path of a library compiled from the PTX, or null.
static const char *(*compile_ptx)(const char *ptx);
static bool (*run_twin)(long id);

extern "C" void mock_set_callbacks(decltype(compile_ptx) compile, decltype(run_twin) run) {
  compile_ptx = compile, run_twin = run;
}

EXPORT mock_submit_twin(cudaStream_t stream, long id) {
  return submit(stream, {Node::twin, "a twin", [id] { return run_twin(id); }});
}

static bool fits(dim3 grid, dim3 block) {
  unsigned threads = block.x * block.y * block.z;
  return grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && threads &&
         threads <= 1024;
}

// Closed kernels: those of torch, cuBLAS, FlashAttention and vLLM's C++.

cudaError_t mock::submit_closed(cudaStream_t stream, const char *name,
                                std::function<bool()> run) {
  if (state.computing && !state.twinned)
    return fail(cudaErrorNotSupported, std::string(name) + " was launched with no twin");
  state.closed_kernels++;
  return submit(stream, {Node::kernel, "a closed kernel", std::move(run)});
}

static std::unordered_map<const void *, const char *> names;

extern "C" void *__cudaRegisterFatBinary(void *binary) { return binary; }
extern "C" void __cudaRegisterFunction(void *, const void *function, char *,
                                       const char *name) {
  LOCKED;
  names[function] = name;
}
EXPORT __cudaGetKernel(const void **kernel, const void *function) {
  return *kernel = function, 0;
}

static thread_local struct {
  dim3 grid, block;
  size_t shared;
  void *stream;
} pushed;

EXPORT __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  return pushed = {grid, block, shared, stream}, 0;
}
EXPORT __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid, *block = pushed.block;
  *shared = pushed.shared, *stream = pushed.stream;
  return 0;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t,
                             cudaStream_t stream) {
  auto found = names.find(function);
  const char *name = found == names.end() ? "an unknown kernel" : found->second;
  if (!fits(grid, block))
    return fail(cudaErrorInvalidConfiguration, std::string(name) + " has a bad grid");
  return submit_closed(stream, name);
}
EXPORT __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                          size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *function,
                                void **arguments) {
  return cudaLaunchKernel(function, launch->gridDim, launch->blockDim, arguments, 0,
                          launch->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *about, const void *) {
  *about = {.maxThreadsPerBlock = 1024, .numRegs = 32};
  about->ptxVersion = about->binaryVersion = 90;
  about->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  return cudaSuccess;
}

// Triton's kernels. Under the mock, what Triton takes for machine code is still PTX.

struct Function {
  std::string name;
  const std::string *ptx;
  void *library = nullptr;
};

CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
  *module = (CUmodule) new std::string((const char *)ptx);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  std::ostringstream ptx;
  if (!(ptx << std::ifstream(path).rdbuf())) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, ptx.str().c_str());
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction) new Function{name, (std::string *)module};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                            : 0;
  return CUDA_SUCCESS;
}

static cudaError_t launch(Function *function, dim3 grid, dim3 block, cudaStream_t stream,
                          void **arguments) {
  const std::string &name = function->name;
  if (!fits(grid, block)) return fail(cudaErrorInvalidValue, name + " has a bad grid");
  size_t programs = size_t(grid.x) * grid.y * grid.z;
  if (!state.computing) return submit(stream, {Node::kernel, name, {}, programs});
  if (!function->library) {
    const char *path = compile_ptx(function->ptx->c_str());
    if (!path || !(function->library = dlopen(path, RTLD_NOW)))
      return fail(cudaErrorInvalidPtx, name + " could not be translated");
  }
  // The launch may run later, or many times, so it keeps its own parameters.
  std::vector<uint64_t> parameters;
  for (auto *size = (int *)dlsym(function->library, "parameter_sizes"); *size; size++)
    memcpy(&parameters.emplace_back(0), *arguments++, *size);
  auto body = (void (*)())dlsym(function->library, "kernel");
  auto run = [=] {
    return run_grid(body, grid, block.x, parameters.data()) || fault(name + " faulted");
  };
  return submit(stream, {Node::kernel, name, run, programs});
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void **arguments, void **) {
  dim3 grid{x, y, z}, block{block_x, block_y, block_z};
  return CUresult(launch((Function *)function, grid, block, stream, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *at, CUfunction function, void **arguments,
                          void **) {
  return cuLaunchKernel(function, at->gridDimX, at->gridDimY, at->gridDimZ, at->blockDimX,
                        at->blockDimY, at->blockDimZ, 0, at->hStream, arguments, nullptr);
}
