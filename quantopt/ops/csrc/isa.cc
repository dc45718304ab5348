#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace quantopt {

#if defined(__x86_64__)

extern const RuleEntry rules_sse2[], rules_avx2[], rules_avx512[];

static std::vector<Isa> Detect() {
  // The builtins also check that the operating system saves the wide registers.
  __builtin_cpu_init();
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C);
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  std::vector<Isa> isas;
  if (avx512) isas.push_back({"avx512", rules_avx512});
  if (avx2) isas.push_back({"avx2", rules_avx2});
  isas.push_back({"sse2", rules_sse2});
  return isas;
}

#else

extern const RuleEntry rules_neon[];

static std::vector<Isa> Detect() { return {{"neon", rules_neon}}; }

#endif

const std::vector<Isa>& SupportedIsas() {
  static const std::vector<Isa> isas = Detect();
  return isas;
}

}  // namespace quantopt
