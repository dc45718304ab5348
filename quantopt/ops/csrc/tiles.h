// A tile is a run of whole blocks that fits in the L1 cache. This file cuts a job into tiles.
#pragma once

#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

// Grids are chosen a block to a lane, so a tile has at least a usual block for each. A block
// that is larger than this is a tile by itself.
constexpr int kTileValues = kLanes > 8 ? 128 * kLanes : 1024;
constexpr int kTileBlocks = 16;
constexpr int kScratchValues = kMaxBlock + 4 * kLanes;  // Reads may run over a block's end.

constexpr int kRun = 32;  // The values that a loop takes between its rounds of prefetching.

// Whether every block is a whole number of vectors.
inline bool FillsVectors(const Job& job) {
  return job.segment % kLanes == 0 && job.block % kLanes == 0;
}

struct Tile {
  int64_t first_block;
  int64_t start;         // Of its values in the leaf.
  int64_t packed_start;  // Of its bytes, where two codes share one.
  int blocks = 0;
  int packed_size = 0;
  int offsets[kTileBlocks + 1] = {};  // Where each block starts in the tile, and the last ends.

  Tile(const Job& job, int64_t first) : first_block(first), uniform_(job.segment % job.block == 0) {
    int64_t per_segment = (job.segment + job.block - 1) / job.block;
    column_ = first % per_segment * job.block;
    start = first / per_segment * job.segment + column_;
    packed_start = first / per_segment * ((job.segment + 1) / 2) + column_ / 2;
  }

  int size() const { return offsets[blocks]; }
  int length(int block) const { return offsets[block + 1] - offsets[block]; }

  // Moves on to the next blocks before `last`. Returns false if there are none.
  QUANTOPT_INLINE bool Advance(const Job& job, int64_t last) {
    first_block += blocks;
    start += size();
    packed_start += packed_size;
    // Where no block is short, each tile is cut like the one before.
    if (blocks > 0 && uniform_ && first_block + blocks <= last) return true;
    packed_size = 0;
    int most = int(Min<int64_t>(last - first_block, kTileBlocks)), end = 0;
    for (blocks = 0; blocks < most; offsets[++blocks] = end) {
      int next = int(Min(job.block, job.segment - column_));
      if (blocks > 0 && end + next > kTileValues) break;
      end += next;
      packed_size += (next + 1) / 2;
      column_ = column_ + next == job.segment ? 0 : column_ + next;
    }
    return blocks > 0;
  }

 private:
  const bool uniform_;
  int64_t column_;  // Where the next block starts in its segment.
};

// Asks for an array's memory a tile ahead, a line at a time, so that the bus never idles while the
// core computes. It fills the L2 cache, which measured faster than filling L1.
class Prefetcher {
 public:
  // With no memory it asks for itself, which costs less than a branch or a bad address.
  Prefetcher() : next_(uintptr_t(this)), stride_(0) {}

  // Starts a tile's length after value `start`, and moves on by `values` with each request.
  Prefetcher(const void* memory, int width, int64_t start, int values) : Prefetcher() {
    if (memory) next_ = uintptr_t(memory) + (start + kTileValues) * width, stride_ = values * width;
  }

  QUANTOPT_INLINE void Fetch() {
    __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
    next_ += stride_;
  }

 private:
  uintptr_t next_, stride_;
};

}  // namespace
}  // namespace quantopt
