// A tile is a few whole blocks, which fit in the L1 cache. This file cuts a job into tiles.
#pragma once

#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

// Grids are chosen a block to a lane, so a tile has a whole number of vectors of blocks if it can.
// A block that is larger than a tile's values is a tile by itself.
constexpr int kTileValues = kLanes > 8 ? 3072 : 1536;
constexpr int kTileBlocks = kLanes > 8 ? 32 : 16;
constexpr int kScratchValues = kMaxBlock + 4 * kLanes;  // Reads may run over a block's end.

struct Tile {
  int64_t first_block;
  int64_t start;         // Of its values in the leaf.
  int64_t packed_start;  // Of its bytes, where two codes share one.
  int blocks = 0;
  int packed_size = 0;
  bool has_stubs = false;             // Whether any block is shorter than a vector.
  int offsets[kTileBlocks + 1] = {};  // Where each block starts in the tile, and the last ends.

  Tile(const Job& job, int64_t first) : first_block(first) {
    int64_t per_segment = (job.segment + job.block - 1) / job.block;
    column_ = first % per_segment * job.block;
    start = first / per_segment * job.segment + column_;
    packed_start = first / per_segment * ((job.segment + 1) / 2) + column_ / 2;
    most_ = int(Min<int64_t>(kTileValues * per_segment / job.segment, kTileBlocks));
    most_ = most_ > kLanes ? most_ / kLanes * kLanes : Max(most_, 1);
    repeats_ = job.segment % job.block == 0 || most_ % per_segment == 0;
  }

  uint32_t bits() const { return ~0u >> (32 - blocks); }  // One for each block.
  int size() const { return offsets[blocks]; }
  int length(int block) const { return offsets[block + 1] - offsets[block]; }
  I32 lengths(int first) const {
    return Load<I32>(offsets + first + 1) - Load<I32>(offsets + first);
  }

  // Moves on to the next blocks before `last`. Returns false if there are none.
  QUANTOPT_INLINE bool Advance(const Job& job, int64_t last) {
    first_block += blocks;
    start += size();
    packed_start += packed_size;
    if (blocks == most_ && first_block + blocks <= last) {  // It may be cut like the one before.
      if (repeats_) return true;
      if (size() == blocks * job.block && column_ + size() < job.segment) {
        column_ += size();
        return true;
      }
    }
    packed_size = 0, has_stubs = false;
    int most = int(Min<int64_t>(last - first_block, most_)), end = 0;
    for (blocks = 0; blocks < most; offsets[++blocks] = end) {
      int next = int(Min(job.block, job.segment - column_));
      if (end + next > kMaxBlock) break;
      end += next;
      packed_size += (next + 1) / 2;
      has_stubs |= next < kLanes;
      column_ = column_ + next == job.segment ? 0 : column_ + next;
    }
    return blocks > 0;
  }

 private:
  int most_;        // Blocks.
  bool repeats_;    // Whether all tiles of `most_` blocks are cut alike.
  int64_t column_;  // Where the next block starts in its segment.
};

}  // namespace
}  // namespace quantopt
