// Moves a tile's 4-bit codes between their stored form, two to a byte, and a byte each.
#pragma once

#include "simd.h"
#include "tiles.h"

namespace quantopt {
namespace {

// A byte pairs a code with the one half its block further on. Both directions run over the end of
// each half, into room that is written afterwards.
template <bool kSigned>
class Nibbles {
 public:
  // `length` is that of every block, or zero.
  explicit Nibbles(int length) : usual_(length == 2 * kHalf) {}

  // The tile's codes, a byte each.
  uint8_t* bytes() { return bytes_; }

  void Unpack(const Tile& tile, const uint8_t* stored) {
    auto widen = [](Bytes nibbles) { return kSigned ? (nibbles ^ 8) - 8 : nibbles; };
    if (usual_) {
      for (int i = 0, size = tile.packed_size; i < size; i += kBytes) {
        Bytes pairs = Load<Bytes>(stored + i);
        Store(bytes_ + LowCode(i), widen(pairs & 15));
        Store(bytes_ + LowCode(i) + kHalf, widen(pairs >> 4));
      }
      return;
    }
    __builtin_memcpy(packed_, stored, tile.packed_size);
    const uint8_t* from = packed_;
    for (int b = 0; b < tile.blocks; ++b) {
      const int half = (tile.length(b) + 1) / 2;
      uint8_t* to = bytes_ + tile.offsets[b];
      for (int i = 0; i < half; i += kBytes) Store(to + i, widen(Load<Bytes>(from + i) & 15));
      for (int i = 0; i < half; i += kBytes)
        Store(to + half + i, widen(Load<Bytes>(from + i) >> 4));
      from += half;
    }
  }

  void Pack(const Tile& tile, uint8_t* stored) {
    if (usual_) {
      for (int i = 0, size = tile.packed_size; i < size; i += kBytes) {
        Store(stored + i, (Load<Bytes>(bytes_ + LowCode(i)) & 15) |
                              Load<Bytes>(bytes_ + LowCode(i) + kHalf) << 4);
      }
      return;
    }
    uint8_t* to = packed_;
    for (int b = 0; b < tile.blocks; ++b) {
      const int half = (tile.length(b) + 1) / 2;
      const uint8_t* from = bytes_ + tile.offsets[b];
      for (int i = 0; i < half; i += kBytes) {
        Store(to + i, (Load<Bytes>(from + i) & 15) | Load<Bytes>(from + half + i) << 4);
      }
      to += half;
      if (tile.length(b) % 2) to[-1] &= 15;
    }
    __builtin_memcpy(stored, packed_, tile.packed_size);
  }

 private:
  // In blocks of 2 * kHalf codes, the place of the code in the low half of byte `i`.
  static constexpr int kHalf = 32;
  static constexpr int LowCode(int i) { return i + (i & -kHalf); }

  const bool usual_;
  alignas(64) uint8_t bytes_[kScratchValues + kBytes];
  alignas(64) uint8_t packed_[kScratchValues / 2 + kBytes];
};

}  // namespace
}  // namespace quantopt
