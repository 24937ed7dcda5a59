// Graphs, and the rules of stream capture.
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "streams.h"

namespace mock {

// A graph and its executable copies share their nodes.
using Graph = std::shared_ptr<std::vector<Node>>;

struct Capture {
  long id;
  Graph *graph;
  std::vector<Stream *> streams;  // The first began it.
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool voided = false;
};
static std::optional<Capture> capture;
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

long capture_id() { return capture ? capture->id : 0; }

cudaError_t void_capture(const std::string &why) {
  if (capture) capture->voided = true;
  return fail(cudaErrorStreamCaptureUnsupported, why);
}

cudaError_t forbid_in_capture(const char *call) {
  LOCKED;
  auto relaxed = cudaStreamCaptureModeRelaxed, global = cudaStreamCaptureModeGlobal;
  if (!capture || capture->mode == relaxed || thread_mode == relaxed) return cudaSuccess;
  bool ours = capture->thread == std::this_thread::get_id();
  if (ours || (capture->mode == global && thread_mode == global))
    return void_capture(std::string(call) + " was called during a capture");
  return cudaSuccess;
}

cudaError_t capture_node(Stream *stream, Node node) {
  if (capture->voided) return cudaErrorStreamCaptureInvalidated;
  (*capture->graph)->push_back(std::move(node));
  stream->progress[stream]++;
  return cudaSuccess;
}

cudaError_t capture_wait(Stream *stream, Event *event) {
  if (event->capture != capture_id())
    return void_capture("a wait crossed the boundary of a capture");
  if (stream == &default_stream) return void_capture("the default stream joined a capture");
  if (!std::exchange(stream->capturing, true)) capture->streams.push_back(stream);
  for (auto [other, nodes] : event->progress)
    stream->progress[other] = std::max(stream->progress[other], nodes);
  return cudaSuccess;
}

}  // namespace mock
using namespace mock;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  LOCKED;
  static long captures;
  Stream *stream = stream_of(handle);
  if (stream == &default_stream) return void_capture("the default stream was captured");
  if (capture) return void_capture("captures were nested");
  auto *graph = new Graph(new std::vector<Node>);
  capture = {++captures, graph, {stream}, mode, std::this_thread::get_id()};
  stream->capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
  LOCKED;
  Stream *origin = stream_of(handle);
  *graph = nullptr;
  if (!capture || capture->streams[0] != origin)
    return fail(cudaErrorStreamCaptureUnmatched, "that stream began no capture");
  Capture ended = *std::exchange(capture, std::nullopt);
  bool joined = true;
  for (Stream *stream : ended.streams)
    joined &= stream->progress[stream] == origin->progress[stream];
  for (Stream *stream : ended.streams) stream->capturing = false, stream->progress.clear();
  if (ended.voided) return fail(cudaErrorStreamCaptureInvalidated, "the capture is void");
  if (!joined) return fail(cudaErrorStreamCaptureUnjoined, "a stream was not joined");
  *graph = (cudaGraph_t)ended.graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus *status) {
  *status = !stream_of(handle)->capturing ? cudaStreamCaptureStatusNone
            : capture->voided             ? cudaStreamCaptureStatusInvalidated
                                          : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  return CUresult(cudaStreamIsCapturing(handle, (cudaStreamCaptureStatus *)status));
}

// torch's allocator finds a graph's memory pool by the capture's id.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  bool capturing = stream_of(handle)->capturing;
  if (id) *id = capturing ? capture->id : 0;
  if (graph) *graph = capturing ? (cudaGraph_t)capture->graph : nullptr;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *size) {
  *size = (*(Graph *)graph)->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = (cudaGraphExec_t) new Graph(*(Graph *)graph);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete (Graph *)graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy((cudaGraph_t)executable);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Graph graph = *(Graph *)executable;
  Stream *stream = stream_of(handle);
  {
    LOCKED;
    if (stream->capturing) return void_capture("a graph was launched in a capture");
    for (const Node &node : *graph) count(node, stream);
  }
  wait_for_room(stream);
  if (!state.computing) return cudaSuccess;
  return enqueue(stream, [graph] {
    for (const Node &node : *graph)
      if (node.run && !node.run()) return false;
    return true;
  });
}
