// What the parts of the mock share. It has one device, whose memory is the host's.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>

// Defines an exported function whose C declaration we do not include or match.
#define EXPORT extern "C" int
#define LOCKED std::lock_guard<std::recursive_mutex> guard(mock::mutex)

namespace mock {

// Shared with Python; `State` in native.py has the same fields.
struct State {
  long computing;  // Whether kernels run. If not, they only take time.
  long late;       // Whether work waits until the host synchronises with it.
  long timed;      // Whether the host really waits for the device's clock.
  long twinned;    // Set while Python stands ready to supply a closed kernel's twin.
  // On the stream: for every kernel and copy, for each program of a Triton kernel, and
  // for each byte that is copied to or from the host.
  double launch_seconds, program_seconds, host_byte_seconds;

  long closed_kernels;
  long launches, bytes_to_host;  // Also inside graphs.
  double busy_seconds;  // While some stream had work.
};
extern State state;
extern std::recursive_mutex mutex;

// Notes a misuse for the tests, and returns `code` as CUDA would.
cudaError_t fail(cudaError_t code, const std::string &why);
// Notes a kernel's illegal access, and returns false. As with a driver, every later
// launch, wait and allocation of the process then fails with `sticky_error`.
bool fault(const std::string &why);
extern cudaError_t sticky_error;

// One kernel, copy or twin. `run` may be empty, and returns whether it succeeded.
struct Node {
  enum Kind { kernel, copy, twin } kind;
  std::string name;
  std::function<bool()> run;
  size_t programs = 0, bytes_to_host = 0, bytes_from_host = 0;
};

// streams.cc
cudaError_t submit(cudaStream_t stream, Node node);
cudaError_t synchronize(cudaStream_t stream);
cudaError_t synchronize_device();

// capture.cc: an error if the calling thread may not make `call` during a capture.
cudaError_t forbid_in_capture(const char *call);

// memory.cc
cudaMemoryType memory_type(const void *address);
size_t used_bytes();
extern bool context_active;

// device.cc
extern const char *const device_name;
extern const size_t total_bytes;
int attribute(int which);

// kernels.cc: a launch whose machine code the mock cannot run.
cudaError_t submit_closed(cudaStream_t stream, const char *name,
                          std::function<bool()> run = {});

// blocks.cc: runs a translated kernel. False if it touched an illegal address.
bool run_grid(void (*body)(), dim3 grid, unsigned threads, const uint64_t *parameters);

}  // namespace mock
