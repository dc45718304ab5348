// What the binding hands to a kernel. Plain data only: inline code here would be compiled once per
// instruction set, and the linker could keep a copy that this processor cannot run.
#pragma once

#include <cstdint>

namespace quantopt {

constexpr int kMaxMoments = 3;
constexpr int kMaxBlock = 4096;

enum class Type { kFloat32, kBfloat16, kFloat16, kSign };

// What is written besides the moments, as in outputs.py.
enum class Output { kNothing, kDirection, kUpdate, kParameter, kMove };

// The first scalars of every rule, as in operands.py.
struct SharedScalars {
  float grad_scale, l2, rate, shrink, skip;
};

// An array that is read from `in` and written to `out`, which may be the same memory.
struct Array {
  const char* in;
  char* out;
  Type type;
};

// One leaf's step. The binding has checked every size.
struct Job {
  const float* scalars;
  uint32_t count;
  Output output;
  int bits;         // 0 for float state.
  int64_t segment;  // Values after which blocks start afresh.
  int64_t block;    // Values in a full block. Float state is cut into blocks too, to share it out.
  Array grad;
  Array param;   // `in` is null if the step does not read it.
  Array result;  // Takes the output. `out` is null if that is nothing.
  Array moments[kMaxMoments];
  Array metas[kMaxMoments];
  uint32_t stride;   // Of the random bits that round a 16-bit output. 0 rounds to nearest.
  uint32_t seed;     // The leaf's own, for that rounding.
  Array correction;  // `in` is null unless the parameter is stepped as 24 bits.
  bool large;        // Its direction would not stay in a core's own cache.
  bool narrow;       // Each block mixes all of the leaf's last axis.
};

// Steps blocks [first, last) of a job.
using Kernel = void (*)(const Job& job, int64_t first, int64_t last);

struct RuleEntry {
  const char* name;  // Null ends a table.
  int scalars;       // After the shared ones.
  int moments;
  Kernel floats;
  Kernel codes;
};

}  // namespace quantopt
