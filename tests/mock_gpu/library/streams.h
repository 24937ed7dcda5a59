// Streams and events, as streams.cc runs them and capture.cc records them.
#pragma once
#include <deque>
#include <map>

#include "mock.h"

namespace mock {

struct Stream;
// For each stream of a capture, how many of its nodes come before this point.
using Progress = std::map<Stream *, long>;

struct Stream {
  std::deque<std::function<bool()>> queue;  // Empty unless work runs late.
  long finished = 0;
  double free_at = 0;  // When the work submitted so far ends, on the device's clock.
  std::deque<double> pending;  // When each of the host's latest launches ends.
  bool capturing = false;
  Progress progress;
};

struct Event {
  bool timed;
  Stream *stream = nullptr;  // Null until recorded.
  long place = 0;            // In that stream's work.
  double time = 0;
  bool polled = false;
  long capture = 0;  // The id of the capture that recorded it, if one did.
  Progress progress;
};

extern Stream default_stream;
Stream *stream_of(cudaStream_t handle);
void count(const Node &node, Stream *stream);
void wait_for_room(Stream *stream);
cudaError_t enqueue(Stream *stream, const std::function<bool()> &work);

// The id of the capture under way, or 0.
long capture_id();
cudaError_t capture_node(Stream *stream, Node node);
cudaError_t capture_wait(Stream *stream, Event *event);
cudaError_t void_capture(const std::string &why);

}  // namespace mock
