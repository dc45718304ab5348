// A tile is a run of whole blocks that fits in the L1 cache. This file cuts a job into tiles.
#pragma once

#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

constexpr int kTileValues = 1024;  // A larger block is a tile by itself.
constexpr int kTileBlocks = 16;
constexpr int kScratchValues = kMaxBlock + 4 * kLanes;  // Reads may run over a block's end.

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

// Asks for an array's memory ahead of a tile, a little with each block. The rule's loop is the only
// one that reads gradients and parameters, and without this the bus would idle during the others.
class Prefetcher {
 public:
  // With no memory it asks for itself, which costs less than a branch or a bad address.
  Prefetcher(const void* memory, int width, int64_t start)
      : base_(memory ? uintptr_t(memory) + (start + kAhead) * width : uintptr_t(this)),
        width_(memory ? width : 0) {}

  QUANTOPT_INLINE void Fetch(int64_t from, int count) const {
    for (int i = 0; i < count; i += 16) {
      __builtin_prefetch(reinterpret_cast<const void*>(base_ + (from + i) * width_));
    }
  }

 private:
  static constexpr int kAhead = kTileValues;  // Values. Farther measured slower.
  uintptr_t base_;
  int width_;
};

}  // namespace
}  // namespace quantopt
