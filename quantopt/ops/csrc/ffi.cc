// The XLA binding: checks buffers, and shares a leaf's blocks over XLA's thread pool.
//
// Arguments: scalars, count, gradient, the parameter if it is read, moments, metadata.
// Results:   the new parameter or the direction, moments, metadata.
// Under vmap every array has the count's axes in front, and each example is a job of its own.

#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "isa.h"
#include "job.h"

namespace quantopt {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kFloatBlock = 1024;
// Large enough to hide a task's set-up, small enough that threads finish together.
constexpr int64_t kTaskValues = 1 << 17;
constexpr int64_t kLargeValues = 1 << 18;

struct Options {
  std::string_view rule, isa;
  int64_t bits, segment, block;
  bool in_place, stochastic;
};

// What went wrong, if anything did.
using Problem = std::optional<std::string>;

// Everything that the tasks need, since they outlive the handler.
struct Work {
  Kernel kernel = nullptr;
  std::vector<Job> jobs;
  int64_t blocks = 0, blocks_per_task = 1, tasks_per_job = 0;
  std::atomic<int64_t> next_task{0};

  int64_t tasks() const { return tasks_per_job * int64_t(jobs.size()); }

  // Returns the number of tasks that this thread took.
  int64_t Run() {
    int64_t done = 0;
    for (int64_t task; (task = next_task.fetch_add(1)) < tasks(); ++done) {
      int64_t first = task % tasks_per_job * blocks_per_task;
      kernel(jobs[task / tasks_per_job], first, std::min(first + blocks_per_task, blocks));
    }
    return done;
  }
};

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

const RuleEntry* FindRule(const Options& options) {
  for (const Isa& isa : SupportedIsas()) {
    if (!options.isa.empty() && options.isa != isa.name) continue;
    for (const RuleEntry* rule = isa.rules; rule->name; ++rule) {
      if (options.rule == rule->name) return rule;
    }
  }
  return nullptr;
}

enum class Holds { kFloats, kCodes, kWords, kDirection };

std::optional<Type> TypeOf(ffi::DataType type, Holds holds) {
  // The kernel reads no type from codes or words.
  if (holds == Holds::kCodes && (type == ffi::S8 || type == ffi::U8)) return Type::kSign;
  if (holds == Holds::kWords && type == ffi::U32) return Type::kFloat32;
  if (holds == Holds::kDirection && type == ffi::S8) return Type::kSign;
  if (holds == Holds::kCodes || holds == Holds::kWords) return std::nullopt;
  if (type == ffi::F32) return Type::kFloat32;
  if (type == ffi::BF16) return Type::kBfloat16;
  if (type == ffi::F16) return Type::kFloat16;
  return std::nullopt;
}

// Hands out the call's buffers to the jobs, and keeps the first problem that it finds.
class Binder {
 public:
  explicit Binder(std::vector<Job>& jobs) : jobs_(jobs) {}

  // `in` or `out` may be null. Each job takes `length` elements, into the array that `pick` gives.
  template <class Pick>
  void Bind(const char* name, const ffi::AnyBuffer* in, const ffi::AnyBuffer* out, Holds holds,
            int64_t length, Pick pick) {
    ffi::DataType dtype = (in ? in : out)->element_type();
    std::optional<Type> type = TypeOf(dtype, holds);
    for (const ffi::AnyBuffer* buffer : {in, out}) {
      if (!buffer || problem) continue;
      if (!type || buffer->element_type() != dtype) {
        problem = std::string(name) + " has an unsupported type, or changes its type";
      } else if (buffer->element_count() != length * jobs_.size()) {
        problem = std::string(name) + " has " + std::to_string(buffer->element_count()) +
                  " elements, expected " + std::to_string(length * jobs_.size());
      }
    }
    if (problem) return;
    for (size_t i = 0; i < jobs_.size(); ++i) {
      auto at = [&](const ffi::AnyBuffer* buffer) {
        return buffer ? static_cast<char*>(buffer->untyped_data()) + i * length * ByteWidth(dtype)
                      : nullptr;
      };
      pick(jobs_[i]) = {at(in), at(out), *type};
    }
  }

  Problem problem;

 private:
  std::vector<Job>& jobs_;
};

Problem Prepare(const Options& options, const std::vector<ffi::AnyBuffer>& in,
                const std::vector<ffi::AnyBuffer>& out, Work& work) {
  const RuleEntry* rule = FindRule(options);
  if (!rule) {
    return "no rule '" + std::string(options.rule) + "' for instruction set '" +
           std::string(options.isa) + "' on this machine";
  }
  const bool coded = options.bits != 0;
  if (coded && ((options.bits != 8 && options.bits != 4) || rule->moments == 0)) {
    return "bits is " + std::to_string(options.bits) + ", which this rule cannot store";
  }
  const size_t state = rule->moments * (coded ? 2 : 1);
  const bool has_param = in.size() == 4 + state;
  if ((!has_param && (options.in_place || in.size() != 3 + state)) || out.size() != 1 + state) {
    return "wrong number of arguments or results: " + std::to_string(in.size()) + " and " +
           std::to_string(out.size());
  }

  if (in[1].element_type() != ffi::U32) return "count must be uint32";
  const int64_t examples = in[1].element_count();
  const int64_t scalars = sizeof(Common) / sizeof(float) + rule->scalars;
  if (in[0].element_type() != ffi::F32 || int64_t(in[0].element_count()) != examples * scalars) {
    return "scalars must be " + std::to_string(scalars) + " float32 values for each count";
  }
  const int64_t size = examples ? in[2].element_count() / examples : 0;
  const int64_t segment = coded ? options.segment : std::max<int64_t>(size, 1);
  const int64_t block = coded ? options.block : kFloatBlock;
  if (block < 1 || block > kMaxBlock) return "block must be from 1 to " + std::to_string(kMaxBlock);
  if (options.bits == 4 && block % 2 && block < segment) return "a full block must have even size";
  if (segment < 1 || size % segment) return "segment must divide the gradient's size";
  work.blocks = size ? size / segment * CeilDiv(segment, block) : 0;

  for (int64_t i = 0; i < examples; ++i) {
    Job& job = work.jobs.emplace_back();
    job.scalars = static_cast<const float*>(in[0].untyped_data()) + i * scalars;
    job.count = static_cast<const uint32_t*>(in[1].untyped_data())[i];
    job.in_place = options.in_place;
    job.stochastic = options.stochastic;
    job.large = size >= kLargeValues;
    job.bits = int(options.bits);
    job.segment = segment;
    job.block = block;
  }
  Binder binder(work.jobs);
  binder.Bind("the gradient", &in[2], nullptr, Holds::kFloats, size,
              [](Job& job) -> Array& { return job.grad; });
  if (has_param) {
    binder.Bind("the parameter", &in[3], options.in_place ? &out[0] : nullptr, Holds::kFloats, size,
                [](Job& job) -> Array& { return job.param; });
  }
  if (!options.in_place) {
    Holds holds = options.rule == "lion" ? Holds::kDirection : Holds::kFloats;
    binder.Bind("the direction", nullptr, &out[0], holds, size,
                [](Job& job) -> Array& { return job.direction; });
  }
  const int64_t stored = options.bits == 4 && size ? size / segment * CeilDiv(segment, 2) : size;
  const ffi::AnyBuffer* old = in.data() + 3 + has_param;
  for (int k = 0, n = rule->moments; k < n; ++k) {
    binder.Bind("a moment", &old[k], &out[1 + k], coded ? Holds::kCodes : Holds::kFloats, stored,
                [k](Job& job) -> Array& { return job.moments[k]; });
    if (!coded) continue;
    binder.Bind("metadata", &old[n + k], &out[1 + n + k], Holds::kWords, work.blocks,
                [k](Job& job) -> Array& { return job.metas[k]; });
  }

  work.kernel = coded ? rule->codes : rule->floats;
  work.blocks_per_task = kTaskValues / block;
  work.tasks_per_job = CeilDiv(work.blocks, work.blocks_per_task);
  return binder.problem;
}

ffi::Future Finished(const Problem& problem) {
  ffi::Promise promise;
  ffi::Future future(promise);
  if (problem) {
    promise.SetError(ffi::Error::InvalidArgument("quantopt: " + *problem));
  } else {
    promise.SetAvailable();
  }
  return future;
}

ffi::Future Step(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                 std::string_view rule, std::string_view isa, int64_t bits, int64_t segment,
                 int64_t block, bool in_place, bool stochastic) {
  std::vector<ffi::AnyBuffer> in, out;
  for (size_t i = 0; i < args.size(); ++i) {
    auto buffer = args.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return Finished("every argument must be an array");
    in.push_back(*buffer);
  }
  for (size_t i = 0; i < rets.size(); ++i) {
    auto buffer = rets.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return Finished("every result must be an array");
    out.push_back(**buffer);
  }
  auto work = std::make_shared<Work>();
  Problem problem =
      Prepare({rule, isa, bits, segment, block, in_place, stochastic}, in, out, *work);
  if (problem) return Finished(problem);

  const int64_t threads = std::min(pool.num_threads(), work->tasks());
  if (threads <= 1) {
    work->Run();
    return Finished(std::nullopt);
  }
  // Handlers occupy the pool's own threads, so waiting here could starve it: return a future. It
  // counts tasks, not threads, so a helper that starts late holds nothing up.
  ffi::CountDownPromise remaining(work->tasks());
  ffi::Future future(remaining);
  auto help = [work, remaining]() mutable {
    if (int64_t done = work->Run()) remaining.CountDown(done);
  };
  for (int64_t i = 1; i < threads; ++i) pool.Schedule(decltype(help)(help));
  help();
  return future;
}

}  // namespace
}  // namespace quantopt

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(QuantoptStep, quantopt::Step,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("rule")
                                  .Attr<std::string_view>("isa")
                                  .Attr<int64_t>("bits")
                                  .Attr<int64_t>("segment")
                                  .Attr<int64_t>("block")
                                  .Attr<bool>("in_place")
                                  .Attr<bool>("stochastic"));

// The names of the instruction sets that run here, best first, with spaces between them.
extern "C" const char* QuantoptIsas() {
  static const std::string names = [] {
    std::string joined;
    for (const quantopt::Isa& isa : quantopt::SupportedIsas()) (joined += isa.name) += ' ';
    return joined;
  }();
  return names.c_str();
}

#pragma GCC visibility pop
