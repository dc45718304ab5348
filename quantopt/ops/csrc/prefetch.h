// Asks for memory before it is needed, at an even pace, so that the bus never idles while the core
// computes. A step is bound by memory, and a pause in these requests is time lost.
#pragma once

#include "floats.h"
#include "job.h"
#include "simd.h"
#include "tiles.h"

namespace quantopt {
namespace {

constexpr int kLine = 64;
constexpr int kAhead = 512;  // The least distance, in values, between a request and its use.

// The address need not be valid.
QUANTOPT_INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Fetches the two arrays of floats that a step waits for: the gradients, and the parameters or the
// output. The stages of a tile share this as they share its time. Choosing grids fetches an eighth
// of the next tile, encoding two eighths, and stepping the other five.
class Prefetcher {
 public:
  static Prefetcher ForStepping(const Job& job, const Tile& tile, bool with_output) {
    return {job, tile.start + tile.size() * 3 / 8, with_output};
  }

  // Makes the requests that are in flight while the grids are chosen.
  static QUANTOPT_INLINE Prefetcher ForEncoding(const Job& job, const Tile& tile, bool with_output,
                                                int moments) {
    Prefetcher ahead(job, tile.start + tile.size(), with_output);
    const int eighth = tile.size() * Width(job.grad.type) / 8;
    ahead.Fetch(0, eighth), ahead.Skip(eighth);
    ahead.bytes_per_block_ = 2 * eighth / (tile.blocks * moments);
    return ahead;
  }

  // Goes with stepping `count` values from the tile's value `i` on, none wider than `width`.
  QUANTOPT_INLINE void Step(uint64_t i, int count, int width) const {
    Fetch(i * width * 5 / 8, count * width * 5 / 8);
  }

  QUANTOPT_INLINE void EncodeBlock() { Fetch(0, bytes_per_block_), Skip(bytes_per_block_); }

 private:
  Prefetcher(const Job& job, int64_t value, bool with_output) {
    auto address = [&](const char* memory, Type type) {
      return uintptr_t(memory) + (value + kAhead) * Width(type);
    };
    other_ = grads_ = address(job.grad.in, job.grad.type);
    if (with_output && job.result.out) other_ = address(job.result.out, job.result.type);
    if (job.param.in) other_ = address(job.param.in, job.param.type);
  }

  QUANTOPT_INLINE void Fetch(uint64_t offset, int bytes) const {
    for (int byte = 0; byte < bytes; byte += kLine)
      Prefetch(grads_ + offset + byte), Prefetch(other_ + offset + byte);
  }

  QUANTOPT_INLINE void Skip(int bytes) { grads_ += bytes, other_ += bytes; }

  uintptr_t grads_, other_;
  int bytes_per_block_ = 0;
};

}  // namespace
}  // namespace quantopt
