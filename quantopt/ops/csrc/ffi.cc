// The XLA binding: checks buffers, and shares a leaf's blocks over XLA's thread pool.
//
// The attributes `operands` and `results` name the call's arrays in order, as operands.py does.
// Under vmap every array has the count's axes in front, and each example is a job of its own.

#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <atomic>
#include <cstring>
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
  std::string_view rule, output, isa;
  int64_t bits, segment, block, stride;
  bool narrow;
};

// A call's operands or its results, by name.
class Buffers {
 public:
  // `names` has a space between each name and the next.
  explicit Buffers(std::string_view names) : unused_(names) {}

  void Add(ffi::AnyBuffer buffer) {
    const size_t end = std::min(unused_.find(' '), unused_.size());
    named_.emplace_back(unused_.substr(0, end), buffer);
    unused_.remove_prefix(std::min(end + 1, unused_.size()));
  }

  const ffi::AnyBuffer* Find(std::string_view name) const {
    for (const auto& [each, buffer] : named_) {
      if (each == name) return &buffer;
    }
    return nullptr;
  }

 private:
  std::string_view unused_;
  std::vector<std::pair<std::string_view, ffi::AnyBuffer>> named_;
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

std::optional<Output> FindOutput(std::string_view name) {
  if (name == "nothing") return Output::kNothing;
  if (name == "direction") return Output::kDirection;
  if (name == "update") return Output::kUpdate;
  if (name == "parameter" || name == "master") return Output::kParameter;
  if (name == "move") return Output::kMove;
  return std::nullopt;
}

enum class Holds { kFloats, kHalves, kCodes, kWords, kDirection };

std::optional<Type> TypeOf(ffi::DataType type, Holds holds) {
  // The kernel reads no type from codes or words.
  if (holds == Holds::kCodes && (type == ffi::S8 || type == ffi::U8)) return Type::kSign;
  if (holds == Holds::kWords && type == ffi::U32) return Type::kFloat32;
  if (holds == Holds::kDirection && type == ffi::S8) return Type::kSign;
  if (holds == Holds::kCodes || holds == Holds::kWords) return std::nullopt;
  if (type == ffi::F32 && holds != Holds::kHalves) return Type::kFloat32;
  if (type == ffi::BF16) return Type::kBfloat16;
  if (type == ffi::F16) return Type::kFloat16;
  return std::nullopt;
}

// Hands out the call's buffers to the jobs, and keeps the first problem that it finds.
class Binder {
 public:
  Binder(const Buffers& operands, const Buffers& results, std::vector<Job>& jobs)
      : operands_(operands), results_(results), jobs_(jobs) {}

  // Either name may be empty. Each job takes `length` elements, into the array that `pick` gives.
  template <class Pick>
  void Bind(const std::string& operand, const std::string& result, Holds holds, int64_t length,
            Pick pick) {
    const ffi::AnyBuffer *in = Find(operands_, operand), *out = Find(results_, result);
    if (problem) return;
    const std::string& name = in ? operand : result;
    ffi::DataType dtype = (in ? in : out)->element_type();
    std::optional<Type> type = TypeOf(dtype, holds);
    for (const ffi::AnyBuffer* buffer : {in, out}) {
      if (!buffer || problem) continue;
      if (!type || buffer->element_type() != dtype) {
        problem = name + " has an unsupported dtype, or changes its dtype";
      } else if (buffer->element_count() != length * jobs_.size()) {
        problem = name + " has " + std::to_string(buffer->element_count()) +
                  " elements, expected " + std::to_string(length * jobs_.size());
      }
    }
    if (problem) return;
    const size_t bytes = length * ByteWidth(dtype);
    for (size_t i = 0; i < jobs_.size(); ++i) {
      auto at = [&](const ffi::AnyBuffer* buffer) {
        return buffer ? static_cast<char*>(buffer->untyped_data()) + i * bytes : nullptr;
      };
      pick(jobs_[i]) = {at(in), at(out), *type};
      if (!out || !IsSkipped(jobs_[i])) continue;
      // What is stepped in place is already right. A skipped direction or update is zero.
      if (!in) std::memset(at(out), 0, bytes);
      if (in && at(in) != at(out)) std::memcpy(at(out), at(in), bytes);
    }
  }

  static bool IsSkipped(const Job& job) {
    return reinterpret_cast<const SharedScalars*>(job.scalars)->skip != 0;
  }

  Problem problem;

 private:
  const ffi::AnyBuffer* Find(const Buffers& buffers, const std::string& name) {
    const ffi::AnyBuffer* buffer = name.empty() ? nullptr : buffers.Find(name);
    if (!name.empty() && !buffer && !problem) problem = name + " is missing";
    return buffer;
  }

  const Buffers &operands_, &results_;
  std::vector<Job>& jobs_;
};

Problem Prepare(const Options& options, const Buffers& in, const Buffers& out, Work& work) {
  const RuleEntry* rule = FindRule(options);
  if (!rule) {
    return "no rule '" + std::string(options.rule) + "' for instruction set '" +
           std::string(options.isa) + "' on this machine";
  }
  const std::optional<Output> output = FindOutput(options.output);
  if (!output) return "no output '" + std::string(options.output) + "'";
  const bool coded = options.bits != 0;
  if (coded && ((options.bits != 8 && options.bits != 4) || rule->moments == 0)) {
    return "bits is " + std::to_string(options.bits) + ", which this rule cannot store";
  }

  const ffi::AnyBuffer *numbers = in.Find("scalars"), *count = in.Find("step_count");
  const ffi::AnyBuffer* grad = in.Find("grad");
  if (!numbers || !count || !grad) return "scalars, step_count or grad is missing";
  if (count->element_type() != ffi::U32) return "step_count must be uint32";
  const int64_t examples = count->element_count();
  const int64_t scalars = sizeof(SharedScalars) / sizeof(float) + rule->scalars;
  if (numbers->element_type() != ffi::F32 ||
      int64_t(numbers->element_count()) != examples * scalars) {
    return "scalars must be " + std::to_string(scalars) + " float32 values for each count";
  }
  const int64_t size = examples ? grad->element_count() / examples : 0;
  const int64_t segment = coded ? options.segment : std::max<int64_t>(size, 1);
  const int64_t block = coded ? options.block : kFloatBlock;
  if (block < 1 || block > kMaxBlock) return "block must be from 1 to " + std::to_string(kMaxBlock);
  if (options.bits == 4 && block % 2 && block < segment) return "a full block must have even size";
  if (segment < 1 || size % segment) return "segment must divide the gradient's size";
  work.blocks = size ? size / segment * CeilDiv(segment, block) : 0;

  const ffi::AnyBuffer* seed = in.Find("seed");
  if (seed && (seed->element_type() != ffi::U32 || int64_t(seed->element_count()) != examples)) {
    return "seed must be one uint32 for each count";
  }

  for (int64_t i = 0; i < examples; ++i) {
    Job& job = work.jobs.emplace_back();
    job.scalars = static_cast<const float*>(numbers->untyped_data()) + i * scalars;
    job.count = static_cast<const uint32_t*>(count->untyped_data())[i];
    job.output = *output;
    job.stride = uint32_t(options.stride);
    job.seed = seed ? static_cast<const uint32_t*>(seed->untyped_data())[i] : 0;
    job.large = size >= kLargeValues;
    job.bits = int(options.bits);
    job.segment = segment;
    job.block = block;
    job.narrow = options.narrow;
  }
  Binder binder(in, out, work.jobs);
  binder.Bind("grad", "", Holds::kFloats, size, [](Job& job) -> Array& { return job.grad; });
  const bool moves = output == Output::kMove;
  const bool master = options.output == "master" || (moves && in.Find("correction"));
  const Holds weights = master || moves ? Holds::kHalves : Holds::kFloats;
  if (moves || in.Find("param")) {
    binder.Bind("param", "", weights, size, [](Job& job) -> Array& { return job.param; });
  }
  if (master) {
    binder.Bind("correction", "correction", Holds::kCodes, size,
                [](Job& job) -> Array& { return job.correction; });
  }
  auto result = [](Job& job) -> Array& { return job.result; };
  if (output == Output::kParameter) binder.Bind("param", "param", weights, size, result);
  if (moves) binder.Bind("", "update", Holds::kFloats, size, result);
  // A float32 update is left to XLA, which makes it from the direction at no cost.
  if (output == Output::kUpdate) binder.Bind("", "update", Holds::kHalves, size, result);
  if (output == Output::kDirection) {
    Holds holds = options.rule == "lion" ? Holds::kDirection : Holds::kFloats;
    binder.Bind("", "update", holds, size, result);
  }
  const int64_t stored = options.bits == 4 && size ? size / segment * CeilDiv(segment, 2) : size;
  for (int k = 0; k < rule->moments; ++k) {
    const std::string moment = "moments" + std::to_string(k), meta = "metas" + std::to_string(k);
    binder.Bind(moment, moment, coded ? Holds::kCodes : Holds::kFloats, stored,
                [k](Job& job) -> Array& { return job.moments[k]; });
    if (!coded) continue;
    binder.Bind(meta, meta, Holds::kWords, work.blocks,
                [k](Job& job) -> Array& { return job.metas[k]; });
  }

  work.jobs.erase(std::remove_if(work.jobs.begin(), work.jobs.end(), Binder::IsSkipped),
                  work.jobs.end());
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
                 std::string_view operands, std::string_view results, std::string_view rule,
                 std::string_view output, std::string_view isa, int64_t bits, int64_t segment,
                 int64_t block, int64_t stride, bool narrow) {
  Buffers in(operands), out(results);
  for (size_t i = 0; i < args.size(); ++i) {
    auto buffer = args.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return Finished("every argument must be an array");
    in.Add(*buffer);
  }
  for (size_t i = 0; i < rets.size(); ++i) {
    auto buffer = rets.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return Finished("every result must be an array");
    out.Add(**buffer);
  }
  auto work = std::make_shared<Work>();
  const Options options = {rule, output, isa, bits, segment, block, stride, narrow};
  Problem problem = Prepare(options, in, out, *work);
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
                                  .Attr<std::string_view>("operands")
                                  .Attr<std::string_view>("results")
                                  .Attr<std::string_view>("rule")
                                  .Attr<std::string_view>("output")
                                  .Attr<std::string_view>("isa")
                                  .Attr<int64_t>("bits")
                                  .Attr<int64_t>("segment")
                                  .Attr<int64_t>("block")
                                  .Attr<int64_t>("stride")
                                  .Attr<bool>("narrow"));

// The names of the instruction sets that run here, best first, with spaces between them.
extern "C" const char* QuantoptIsas() {
  static const std::string names = [] {
    std::string joined;
    for (const quantopt::Isa& isa : quantopt::SupportedIsas()) (joined += isa.name) += ' ';
    return joined;
  }();
  return names.c_str();
}

// The names of the rules, likewise.
extern "C" const char* QuantoptRules() {
  static const std::string names = [] {
    std::string joined;
    for (auto* rule = quantopt::SupportedIsas()[0].rules; rule->name; ++rule)
      (joined += rule->name) += ' ';
    return joined;
  }();
  return names.c_str();
}

// A digest of the sources, from CMakeLists.txt.
extern "C" const char* QuantoptSources() { return QUANTOPT_SOURCES; }

#pragma GCC visibility pop
