// The instruction sets that this build holds and this processor runs.
#pragma once

#include <string_view>
#include <vector>

#include "job.h"

namespace quantopt {

struct Isa {
  std::string_view name;
  const RuleEntry* rules;
};

// Best first, and never empty.
const std::vector<Isa>& SupportedIsas();

}  // namespace quantopt
