// When work runs: at once, or as late as CUDA allows. And when it ends, by the clock.
#include "streams.h"

#include <sys/prctl.h>

#include <chrono>
#include <set>
#include <thread>
#include <utility>

namespace mock {

Stream default_stream;
static std::set<Stream *> streams = {&default_stream};

Stream *stream_of(cudaStream_t handle) {
  return uintptr_t(handle) <= uintptr_t(cudaStreamPerThread) ? &default_stream
                                                             : (Stream *)handle;
}

// An untimed device never waits for the host, which keeps its times repeatable.
static double now() {
  auto time = std::chrono::steady_clock::now().time_since_epoch();
  return state.timed ? std::chrono::duration<double>(time).count() : 0;
}

static void sleep_until(double time) {
  if (!state.timed || time <= now()) return;
  prctl(PR_SET_TIMERSLACK, 1);
  std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
}

static void occupy(Stream *stream, double seconds) {
  static double device_free_at;
  double start = std::max(stream->free_at, now());
  stream->free_at = start + seconds;
  state.busy_seconds += std::max(stream->free_at - std::max(start, device_free_at), 0.0);
  device_free_at = std::max(device_free_at, stream->free_at);
}

void count(const Node &node, Stream *stream) {
  if (node.kind == Node::twin) return;
  state.launches++, state.bytes_to_host += node.bytes_to_host;
  occupy(stream, state.launch_seconds + node.programs * state.program_seconds +
                     (node.bytes_to_host + node.bytes_from_host) * state.host_byte_seconds);
}

// After each launch. A driver blocks while its queue is full; a graph is one entry.
void wait_for_room(Stream *stream) {
  const size_t QUEUE_LENGTH = 1024;
  double oldest = 0;
  {
    LOCKED;
    stream->pending.push_back(stream->free_at);
    if (stream->pending.size() <= QUEUE_LENGTH) return;
    oldest = stream->pending.front();
    stream->pending.pop_front();
  }
  sleep_until(oldest);
}

static bool run_until(Stream *stream, long place) {
  bool sound = true;
  while (stream->finished < place) {
    auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    stream->finished++;
    sound &= !sticky_error && work();
  }
  return sound;
}

static long end_of(Stream *stream) { return stream->finished + stream->queue.size(); }

static cudaError_t outcome(bool sound) {
  if (sticky_error) return sticky_error;
  return sound ? cudaSuccess : fail(cudaErrorLaunchFailure, "a kernel failed");
}

// Not under the lock: work may need the GIL, whose holder may be calling us.
cudaError_t enqueue(Stream *stream, const std::function<bool()> &work) {
  if (sticky_error || !work) return sticky_error;
  if (!state.late) return outcome(work());
  stream->queue.push_back(work);
  return cudaSuccess;
}

cudaError_t submit(cudaStream_t handle, Node node) {
  Stream *stream = stream_of(handle);
  {
    LOCKED;
    if (stream->capturing) return capture_node(stream, std::move(node));
    // CUDA allows this, but whoever captures meant it to be in the graph.
    if (node.kind != Node::twin && capture_id())
      fail(cudaSuccess, node.name + " ran outside the capture");
    count(node, stream);
  }
  wait_for_room(stream);
  return enqueue(stream, node.run);
}

static cudaError_t wait_for(Stream *stream, long place, double time) {
  sleep_until(time);
  return outcome(run_until(stream, place));
}

cudaError_t synchronize(cudaStream_t handle) {
  Stream *stream = stream_of(handle);
  if (stream->capturing) return void_capture("the host waited for a capturing stream");
  if (auto error = forbid_in_capture("cudaStreamSynchronize")) return error;
  return wait_for(stream, end_of(stream), stream->free_at);
}

cudaError_t synchronize_device() {
  if (capture_id()) return void_capture("the host waited for the device in a capture");
  for (Stream *stream : streams)
    if (auto error = wait_for(stream, end_of(stream), stream->free_at)) return error;
  return cudaSuccess;
}

}  // namespace mock
using namespace mock;

// The time that kernels take beyond their launches. See charges.py.
extern "C" void mock_spend(cudaStream_t handle, double seconds) {
  LOCKED;
  occupy(stream_of(handle), seconds);
}

// All streams are non-blocking, as torch's are.
cudaError_t cudaStreamCreate(cudaStream_t *handle) {
  LOCKED;
  *handle = (cudaStream_t)*streams.insert(new Stream).first;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *handle, unsigned) {
  return cudaStreamCreate(handle);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *handle, unsigned, int) {
  return cudaStreamCreate(handle);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) { return synchronize(handle); }
CUresult cuStreamSynchronize(CUstream handle) { return CUresult(synchronize(handle)); }
cudaError_t cudaDeviceSynchronize() { return synchronize_device(); }
CUresult cuCtxSynchronize() { return CUresult(synchronize_device()); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *handle, unsigned flags) {
  *handle = (cudaEvent_t) new Event{.timed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t *handle) {
  return cudaEventCreateWithFlags(handle, 0);
}
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete (Event *)handle;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned flags) {
  LOCKED;
  Event *event = (Event *)handle;
  Stream *stream = stream_of(on);
  *event = {event->timed, stream, end_of(stream), std::max(stream->free_at, now())};
  if (stream->capturing && !(flags & cudaEventRecordExternal)) {
    event->capture = capture_id();
    event->progress = stream->progress;
  }
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  return cudaEventRecordWithFlags(handle, on, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned) {
  LOCKED;
  Event *event = (Event *)handle;
  Stream *stream = stream_of(on), *other = event->stream;
  if (!other) return cudaSuccess;
  if (event->capture || stream->capturing) return capture_wait(stream, event);
  stream->free_at = std::max(stream->free_at, event->time);
  return enqueue(stream, [other, place = event->place] { return run_until(other, place); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  Event *event = (Event *)handle;
  if (event->capture) return void_capture("the host waited for a captured event");
  if (auto error = forbid_in_capture("cudaEventSynchronize")) return error;
  return event->stream ? wait_for(event->stream, event->place, event->time) : cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Event *event = (Event *)handle;
  if (event->capture) return void_capture("the host queried a captured event");
  if (auto error = forbid_in_capture("cudaEventQuery")) return error;
  if (sticky_error) return sticky_error;
  if (state.timed && event->time > now()) return cudaErrorNotReady;
  if (!event->stream || event->stream->finished >= event->place) return cudaSuccess;
  // Late work must run some time, or a host that polls would never see it end.
  if (!std::exchange(event->polled, true)) return cudaErrorNotReady;
  return outcome(run_until(event->stream, event->place));
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) {
  Event *start = (Event *)from, *end = (Event *)to;
  if (!start->stream || !end->stream || !start->timed || !end->timed)
    return fail(cudaErrorInvalidResourceHandle, "the time of an untimed event was read");
  *milliseconds = 1e3 * (end->time - start->time);
  return cudaSuccess;
}
