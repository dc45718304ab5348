// Runs one instruction set's kernels without XLA, so that they can be emulated and sanitized.
//
// Every rule takes a few steps over many layouts and types, on two threads, in buffers of exactly
// the right size, with special values and corrupt metadata. It prints a hash of each result.
// Instruction sets with a fused multiply-add must print the same lines.

#include <cstdio>
#include <cstring>
#include <new>
#include <random>
#include <thread>
#include <vector>

#include "job.h"

namespace quantopt {
extern const RuleEntry QUANTOPT_TABLE[];
}
using namespace quantopt;

namespace {

std::mt19937 random_bits(0);

// Aligned as XLA's buffers are.
struct Aligned {
  using value_type = char;
  template <class>
  struct rebind {
    using other = Aligned;
  };
  char* allocate(size_t size) {
    return static_cast<char*>(operator new(size, std::align_val_t(64)));
  }
  void deallocate(char* memory, size_t) { operator delete(memory, std::align_val_t(64)); }
};

struct Buffer {
  Type type;
  std::vector<char, Aligned> bytes;

  Buffer(Type type, int64_t count) : type(type), bytes(count * width()) {}
  int width() const { return type == Type::kFloat32 ? 4 : type == Type::kSign ? 1 : 2; }
  Array array() { return {bytes.data(), bytes.data(), type}; }
  int magnitude_bits() const { return 8 * width() - 1; }
  uint32_t infinity() const {
    return type == Type::kFloat32 ? 0x7F800000 : type == Type::kBfloat16 ? 0x7F80 : 0x7C00;
  }

  // Values a little below 1 or zero, and one in `wild` of any bit pattern at all.
  void Fill(int wild) {
    for (size_t i = 0; i < bytes.size(); i += width()) {
      uint32_t bits = random_bits(), kind = random_bits() % wild;
      if (kind > 0) bits = kind % 7 ? (bits & 0x83FFFFFF) | 0x38000000 : 0;
      bits >>= 32 - 8 * width();
      std::memcpy(&bytes[i], &bits, width());
    }
  }

  // Processors differ in the sign and payload of a NaN, so all count as one value.
  uint64_t Hash(uint64_t hash, bool floats) const {
    for (size_t i = 0; i < bytes.size(); i += width()) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes[i], width());
      if (floats && (bits & ((1u << magnitude_bits()) - 1)) > infinity()) bits = ~0u;
      hash = (hash ^ bits) * 0x100000001B3;
    }
    return hash;
  }
};

uint64_t Run(const RuleEntry& rule, int bits, int64_t segment, int64_t block, Type type,
             Output output, bool corrupt) {
  const int64_t segments = 3 + 5000 / segment, size = segments * segment;
  const int64_t blocks = segments * ((segment + block - 1) / block);
  const int64_t stored = bits == 4 ? segments * ((segment + 1) / 2) : size;
  const bool signs = output == Output::kDirection && !std::strcmp(rule.name, "lion");
  const bool half = output == Output::kUpdate || (output == Output::kMove && bits != 8);
  const Type written = signs ? Type::kSign : half ? type : Type::kFloat32;
  Buffer grad(type, size), param(type, size), out(written, size), correction(Type::kSign, size);
  std::vector<Buffer> moments(rule.moments, Buffer(bits ? Type::kSign : type, stored));
  std::vector<Buffer> metas(rule.moments, Buffer(Type::kFloat32, blocks));
  // No 16-bit value times 0.013 rounds up to the least normal float, which only ARM would flush.
  float scalars[] = {0.5, 0.01, 0.1, 0.01, 0, 0.9, 0.1, 0.99, 0.013, 2, 0.1, 3, 0, 1e-8, 0, 1};

  Job job = {scalars, 0, output, bits, segment, block, grad.array(), param.array()};
  if (output != Output::kNothing) job.result = (output == Output::kParameter ? param : out).array();
  for (int k = 0; k < rule.moments; ++k) {
    job.moments[k] = moments[k].array(), job.metas[k] = metas[k].array();
    if (corrupt) moments[k].Fill(1), metas[k].Fill(1);
  }
  param.Fill(1000);
  job.narrow = type == Type::kFloat16;
  const Kernel kernel = bits ? rule.codes : rule.floats;
  for (; job.count < 3; ++job.count) {
    grad.Fill(300);
    job.stride = job.count == 1 || output == Output::kMove ? 0xBB67AE85 : 0;
    const bool weights = output == Output::kParameter || output == Output::kMove;
    const bool master = weights && type != Type::kFloat32 && job.count > 0;
    if (master && bits != 4 && segment % 32) job.correction = correction.array();
    job.large = type == Type::kFloat32;
    scalars[1] = job.count == 2 ? 0.01f : 0;  // Coupled decay, which takes a pass of its own.
    scalars[10] = job.count == 1 ? 0.1f : 0;  // Adam's g_weight, which takes it the long way.
    std::thread other(kernel, job, blocks / 2, blocks);
    kernel(job, 0, blocks / 2);
    other.join();
  }
  uint64_t hash = out.Hash(param.Hash(correction.Hash(0, false), true), !signs);
  for (int k = 0; k < rule.moments; ++k) hash = metas[k].Hash(moments[k].Hash(hash, !bits), false);
  return hash;
}

}  // namespace

int main() {
  const int64_t layouts[][2] = {{1, 1},     {65, 65},   {96, 96},  {192, 64},   {160, 128},
                                {120, 120}, {256, 128}, {301, 16}, {5000, 4096}};
  for (const RuleEntry* rule = QUANTOPT_TABLE; rule->name; ++rule) {
    for (int bits = 0; bits <= (rule->moments ? 8 : 0); bits += 4) {
      for (auto [segment, block] : layouts) {
        for (Type type : {Type::kFloat32, Type::kBfloat16, Type::kFloat16}) {
          const Output third = type == Type::kFloat32 ? Output::kNothing : Output::kUpdate;
          for (Output output : {Output::kDirection, Output::kParameter, third, Output::kMove}) {
            if (output == Output::kMove && type == Type::kFloat32) continue;
            uint64_t hash = Run(*rule, bits, segment, block, type, output, false);
            std::printf("%s bits %d, blocks of %d in %d, type %d, output %d: %016llx\n", rule->name,
                        bits, int(block), int(segment), int(type), int(output),
                        static_cast<unsigned long long>(hash));
          }
        }
        Run(*rule, bits, segment, block, Type::kFloat32, Output::kParameter, true);
      }
    }
  }
}
