// What happens on the control thread. Nothing here may allocate, lock or wait once the runner is made. The rules and
// their names are those of the Python client's _runner.py, and the scenario tests hold the two together.
#include "evenstep/runner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string_view>
#include <utility>

#include "blend.h"
#include "caller.h"
#include "droid.h"
#include "failure.h"
#include "text.h"

namespace evenstep {
namespace {

using internal::Failed;
using internal::Rows;
using Ticks = std::int64_t;

constexpr std::size_t kRememberedDelays = 8;
constexpr Ticks kSpareTicks = 2;  // for an answer that is slower than any remembered
constexpr Ticks kMaxRetryPauseTicks = 8;
constexpr Ticks kNever = std::numeric_limits<Ticks>::max();
constexpr double kUsualRateHz = 15;  // DROID's, until the caller or the server says
constexpr long long kMaxRows = 4096, kMaxWidth = 256;  // of a message
constexpr double kPaceSlack = 1.05;  // for a period that was rounded, and so that a loop loses what it gained
constexpr double kEarlyTicks = 2, kMostEarlyTicks = 2.5;  // the second is capped so that a hold ends soon

using Sentences = std::array<char, sizeof Failure::message>;

void Keep(const std::string& text, Sentences& kept) { kept[text.copy(kept.data(), kept.size() - 1)] = 0; }

struct Moment {
  Ticks tick = 0;
  double seconds = 0;
};

struct Request {
  internal::Call* call;
  Moment sent;
  Ticks executed;  // rows handed out before its observation
};

// What `Reset` forgets.
struct Episode {
  Rows plan;              // not handed out yet
  std::size_t width = 0;  // of the last row handed out; 0 before the first
  Moment observed;        // of the plan's observation
  Moment moved;           // when the last row was first handed out
  Ticks executed = 0, executed_before = 0, chunk_size = 0;
  Ticks retry_tick = 0, retry_pause = 1;
  bool moving = false, may_hold = false, needs_resume = false, new_chunk = false, stopped = false;
  bool outdated = false;  // the plan is to be replaced as soon as may be
  bool held = false;      // the pose at the first tick without a new row is known
  double gained = 0;      // ticks that the loop is ahead of its clock
  std::optional<Failure> error;
  std::optional<std::size_t> layout;  // a hash, since the text may be of any length
  Sentences layout_text{}, warnings{}, limit_violations{};
};

void CheckRange(const char* name, std::optional<long long> value, long long lowest, long long highest = kNever) {
  if (!value || (lowest <= *value && *value <= highest)) return;
  const std::string most = highest == kNever ? "" : internal::Text(" and at most ", highest);
  throw std::invalid_argument(internal::Text(name, ": got ", *value, ", need at least ", lowest, most));
}

RunnerOptions Checked(RunnerOptions options) {
  CheckRange("max_rows", options.max_rows, 1, kMaxRows);
  CheckRange("max_width", options.max_width, 1, kMaxWidth);
  CheckRange("blend_ticks", options.blend_ticks, 0, options.max_rows);
  CheckRange("replan_ticks", options.replan_ticks, 1);
  CheckRange("max_age_ticks", options.max_age_ticks, 1);
  CheckRange("hold_after_ticks", options.hold_after_ticks, 1);
  if (options.rate_hz && !(*options.rate_hz > 0 && std::isfinite(*options.rate_hz))) {
    throw std::invalid_argument(internal::Text("rate_hz: got ", *options.rate_hz, ", need a number above 0"));
  }
  if (options.commit && options.guide) {
    throw std::invalid_argument("guide: got it and commit, need only one of the two");
  }
  options.limits = internal::CheckedColumns(std::move(options.limits));
  return options;
}

std::optional<std::size_t> HashOf(std::string_view text) {
  return text.empty() ? std::nullopt : std::optional(std::hash<std::string_view>()(text));
}

std::optional<Failure> OutOfRange(Rows rows, const std::vector<internal::Limit>& limits) {
  for (std::size_t at = 0; at < rows.count * rows.width; ++at) {
    const internal::Limit& limit = limits[at % rows.width];
    if (limit.lowest <= rows.data[at] && rows.data[at] <= limit.highest) continue;
    return Failed(StatusCode::kFailedPrecondition, "LIMIT_EXCEEDED",
                  "value %zu would be %g, and cannot be kept within %g to %g", at % rows.width + 1, rows.data[at],
                  limit.lowest, limit.highest);
  }
  return std::nullopt;
}

Ticks OrNever(std::optional<int> ticks) { return ticks ? *ticks : kNever; }

}  // namespace

class ChunkRunner::State : Episode {
 public:
  State(Policy& policy, Observe observe, const RunnerOptions& options)
      : options_(Checked(options)), caller_(policy, std::move(observe), options_) {}

  Tick Step(const double* pose, std::size_t size) {
    const Moment before = std::exchange(now_, {now_.tick + 1, Clock()});
    pose_ = pose;
    pose_size_ = pose ? size : 0;
    fatal_ = false;
    DropWhatIsOld(before);
    Collect();
    const bool too_fast = !fatal_ && KeepsGaining(now_.seconds - before.seconds);
    if (too_fast) {
      DropPlan();
    } else if (!fatal_ && ShouldAsk()) {
      Ask();
      Collect();
    }
    Tick tick;
    if (!fatal_) HandOut(tick);
    tick.width = width;
    tick.action_space = space_;
    tick.rate_hz = rate_hz_;
    tick.needs_resume = needs_resume;
    tick.stopped = stopped;
    tick.error = too_fast ? &too_fast_ : error ? &*error : nullptr;
    tick.warnings = warnings.data();
    tick.limit_violations = limit_violations.data();
    tick.fatal = fatal_;
    return tick;
  }

  void Replan() {
    ForgetRequest();
    outdated = true;
    retry_tick = 0;
    retry_pause = 1;
  }

  void Stop() {
    if (stopped) return;
    Replan();
    stopped = true;
    new_chunk = false;
    if (moving && plan.count && AreTargets(space_)) {
      internal::Brake(last_.data(), plan, options_.blend_ticks, space_, next_plan_.data());
      const bool knows_turns = internal::RowLayoutOf(space_).quaternion.has_value();
      for (std::size_t at = 0; !knows_turns && at < options_.blend_ticks * width; ++at) {
        if (limits_[at % width].turns) next_plan_[at] = last_[at % width];  // its quaternions are never faded
      }
      TakeNextPlan(options_.blend_ticks, width);
    } else {
      plan = {};
    }
  }

  void Resume() {
    if (!needs_resume && !stopped) return;
    needs_resume = stopped = may_hold = false;
    moved = {now_.tick, Clock()};
  }

  void Skip(std::size_t rows) {
    if (moving && rows && plan.count) Execute(std::min(rows, plan.count), {now_.tick, Clock()});
  }

  void Reset() {
    ForgetRequest();
    static_cast<Episode&>(*this) = {};
  }

 private:
  double Clock() const {
    if (options_.clock) return options_.clock();
    if (options_.executor) return 0;
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // In ticks: calls of `Step`, or the time that has passed if that is more.
  Ticks Age(const Moment& since) const {
    const double by_clock = std::fmin(std::fmax((now_.seconds - since.seconds) * rate_hz_, 0), 1e15);
    return std::max(now_.tick - since.tick, static_cast<Ticks>(by_clock));
  }

  // Whether the loop is too fast. Lateness earns no credit: catching up would speed the arm. A loop may poll for its
  // first row, a clock that stands still is not real time, and no `max_age_ticks` is how a simulator turns that off.
  bool KeepsGaining(double seconds) {
    if (width && seconds > 0 && (options_.clock || options_.max_age_ticks)) {
      gained = std::clamp(gained + 1 - seconds * rate_hz_ * kPaceSlack, 0.0, kMostEarlyTicks);
    }
    return gained > kEarlyTicks;
  }

  void DropPlan() {
    plan = {};
    moving = new_chunk = false;
  }

  void NoteHold() {
    if (!may_hold || std::exchange(held, true)) return;
    for (std::size_t at = 0; at < width; ++at) held_[at] = at < pose_size_ ? pose_[at] : std::nan("");
  }

  Ticks RowsLeft() const { return static_cast<Ticks>(plan.count); }
  Ticks LongestDelay() const { return *std::max_element(delays_.begin(), delays_.end()); }

  void TakeNextPlan(std::size_t count, std::size_t row_width) {
    plan_.swap(next_plan_);
    plan = {plan_.data(), count, row_width};
  }

  void Execute(std::size_t rows, Moment when) {
    width = plan.width;
    std::copy_n(plan[rows - 1], width, last_.begin());
    plan = plan.From(rows);
    moved = when;
    executed += static_cast<Ticks>(rows);
  }

  void HandOut(Tick& tick) {
    moving = plan.count > 0;
    if (moving) {
      Execute(1, now_);
      may_hold = AreTargets(space_);  // a repeated motion would not stop
      held = false;
    } else {
      NoteHold();
    }
    tick.action = moving || may_hold ? last_.data() : nullptr;
    tick.ahead = plan.count ? plan.data : nullptr;
    tick.ahead_rows = plan.count;
    tick.holding = !moving;
    tick.new_chunk = std::exchange(new_chunk, false);
  }

  void DropWhatIsOld(const Moment& previous_step) {
    if (!width) return;
    if (options_.max_age_ticks) {
      // After a pause, anything may have moved the robot, so even its last target could be a jump.
      const bool paused = Age(previous_step) > std::fmin(std::fmax(chunk_size, rate_hz_), max_age_);
      const Ticks lateness = Age(observed) - (executed - executed_before);
      if (paused || (plan.count && lateness > max_age_)) {
        DropPlan();
        may_hold = may_hold && !paused;
      }
    }
    if (!plan.count && !stopped && Age(moved) > OrNever(options_.hold_after_ticks)) {
      needs_resume = true;
      ForgetRequest();
    }
  }

  // A request is wanted for as long as it is not cancelled.
  void ForgetRequest() {
    if (request_) request_->call->cancel = true;
  }

  // Whether another may start before the request ends.
  bool LeaveBehind(int most) {
    if (caller_.OthersRunning(*request_->call) >= most) return false;
    ForgetRequest();
    request_.reset();
    return true;
  }

  bool ShouldAsk() {
    if (stopped || needs_resume || now_.tick < retry_tick) return false;
    if (request_ && !(request_->call->cancel && LeaveBehind(internal::Caller::kMaxLeftCalls))) return false;
    if (outdated || chunk_size - RowsLeft() >= OrNever(options_.replan_ticks)) return true;
    // Rows executed during a wait are cut from its answer, so asking before half way only shortens the next plan.
    return RowsLeft() <= std::min(HandOverTicks(), chunk_size / 2);
  }

  // From a request until its answer has surely been faded in.
  Ticks HandOverTicks() const { return LongestDelay() + kSpareTicks + (AreTargets(space_) ? options_.blend_ticks : 0); }

  void Ask() {
    if (pose_size_ > options_.max_width) {
      return Fail(Failed(StatusCode::kInvalidArgument, "INVALID_INPUT", "pose: got %zu values, but max_width is %zu",
                         pose_size_, options_.max_width));
    }
    // Never padded: ticks spent holding use up no row. An outdated plan would draw the answer towards the old task.
    const Ticks left = outdated ? 0 : RowsLeft(), delay = std::min(left, LongestDelay());
    Rows sent = plan;
    sent.count = options_.guide ? std::min(left, HandOverTicks()) : options_.commit ? delay : 0;
    request_ = {&caller_.Start(pose_, pose_size_, sent, space_, delay), now_, executed};
  }

  void Collect() {
    if (!request_) return;
    const Request request = *request_;
    if (request.call->running) {
      if (const Ticks age = Age(request.sent); age > max_age_) {
        error = TooOld("no answer has come", age);
        LeaveBehind(1);  // more would bury a slow server
      }
      return;
    }
    request_.reset();
    if (request.call->cancel) return;
    if (const auto failure = request.call->failure ? request.call->failure : Adopt(request)) return Fail(*failure);
    delays_[answers_++ % kRememberedDelays] = now_.tick - request.sent.tick;
    error.reset();
    retry_pause = 1;
    outdated = false;
  }

  void Fail(const Failure& failure) {
    error = failure;
    retry_tick = now_.tick + retry_pause;
    retry_pause = std::min(2 * retry_pause, kMaxRetryPauseTicks);
    fatal_ = !internal::MayPass(failure);
  }

  Failure TooOld(const char* what, long long age) const {
    return Failed(StatusCode::kDeadlineExceeded, "TOO_OLD",
                  "%s %lld ticks after its observation; max_age_ticks is %d. For a server this slow, raise or unset it",
                  what, age, *options_.max_age_ticks);
  }

  // Why the answer cannot go on with this episode, or with the poses that came with it.
  std::optional<Failure> Misfit(const internal::Call& call) const {
    const Actions& actions = call.chunk.actions;
    if (width && (actions.space != space_ || actions.width != width)) {
      return Failed(StatusCode::kUnknown, internal::kInvalidReply,
                    "actions: got rows of %zu %s values after %zu %s values; call Reset() first", actions.width,
                    Name(actions.space), width, Name(space_));
    }
    if (width && call.chunk.rate_hz != rate_hz_) {
      return Failed(StatusCode::kUnknown, internal::kInvalidReply, "rate_hz: got %g after %g; call Reset() first",
                    call.chunk.rate_hz, rate_hz_);
    }
    if (width && layout && layout != HashOf(call.layout)) {
      return Failed(StatusCode::kUnknown, internal::kInvalidReply,
                    "columns: got %.400s after %.400s; call Reset() first",
                    call.layout.empty() ? "none" : call.layout.c_str(), layout_text.data());
    }
    for (std::size_t size : {call.pose.size(), pose_size_}) {
      if (AreTargets(actions.space) && !internal::PoseFits(size, actions.space, actions.width)) {
        return Failed(StatusCode::kInvalidArgument, "INVALID_INPUT", "pose: got %zu values, need a row's %zu or none",
                      size, actions.width);
      }
    }
    return std::nullopt;
  }

  std::optional<Failure> Adopt(const Request& request) {
    const internal::Call& call = *request.call;
    if (auto misfit = Misfit(call)) return misfit;
    const Actions& actions = call.chunk.actions;
    space_ = actions.space;
    rate_hz_ = call.chunk.rate_hz;
    if (const Ticks age = Age(request.sent); age > max_age_) return TooOld("dropped an answer that came", age);
    Keep(call.warnings, warnings);
    Keep(call.limit_violations, limit_violations);
    if (call.chunk.AllCamerasAreBlank()) {
      DropPlan();
      return Failed(StatusCode::kFailedPrecondition, "CAMERAS_BLANK",
                    "every camera is blank, so the policy's answer is not used");
    }
    std::copy(call.limits.begin(), call.limits.end(), limits_.begin());
    // Ticks spent still skip nothing: a motion dropped for them would leave the robot short of where the rest begin.
    const Rows chunk{actions[0], actions.rows(), actions.width};
    const std::size_t skip = std::min<std::size_t>(executed - request.executed, chunk.count);
    if (skip < chunk.count && AreTargets(space_)) {
      Join(call, chunk, skip);
    } else {
      internal::CutMotions(chunk.From(skip), call.limits.data(), next_plan_.data());
    }
    if (auto breach = OutOfRange({next_plan_.data(), chunk.count - skip, chunk.width}, call.limits)) return breach;
    layout = HashOf(call.layout);
    Keep(call.layout, layout_text);
    TakeNextPlan(chunk.count - skip, chunk.width);
    chunk_size = static_cast<Ticks>(chunk.count);
    new_chunk = plan.count > 0;
    observed = request.sent;
    executed_before = request.executed;
    return std::nullopt;
  }

  void Join(const internal::Call& call, Rows chunk, std::size_t skip) {
    const std::size_t fade = options_.blend_ticks;
    const internal::Seam seam{chunk, skip, space_, call.limits.data(), fade, next_plan_.data(), scratch_.data()};
    if (moving) return seam.FromPlan(last_.data(), plan);
    internal::MeasuredPose(call.pose.data(), call.pose.size(), space_, call.limits, seen_.data());
    internal::MeasuredPose(pose_, pose_size_, space_, call.limits, present_.data());
    for (std::size_t at = 0; at < chunk.width; ++at) {  // it may have been moved during the wait
      if (std::isnan(present_[at])) present_[at] = seen_[at];
    }
    if (!width) return seam.FromStart(seen_.data(), present_.data());
    NoteHold();
    seam.FromRest(last_.data(), present_.data(), held ? held_.data() : nullptr);
  }

  std::vector<double> RoomFor(std::size_t rows) const { return std::vector<double>(rows * options_.max_width); }

  const RunnerOptions options_;
  const Ticks max_age_ = OrNever(options_.max_age_ticks);
  std::vector<double> plan_ = RoomFor(options_.max_rows), next_plan_ = plan_;
  std::vector<double> scratch_ = RoomFor(options_.max_rows + 1);
  std::vector<double> last_ = RoomFor(1), seen_ = last_, present_ = last_, held_ = last_;
  std::vector<internal::Limit> limits_ = std::vector<internal::Limit>(options_.max_width);  // of the last chunk
  const Failure too_fast_ = Failed(StatusCode::kFailedPrecondition, "LOOP_TOO_FAST",
                                   "Step is called faster than the policy's rate. A simulator that runs faster than "
                                   "real time should pass its own clock");
  ActionSpace space_ = options_.action_space.value_or(ActionSpace::kJointPosition);
  double rate_hz_ = options_.rate_hz.value_or(kUsualRateHz);
  Moment now_{0, Clock()};
  std::array<Ticks, kRememberedDelays> delays_{};
  std::size_t answers_ = 0;
  std::optional<Request> request_;
  const double* pose_ = nullptr;  // these three are of the step under way
  std::size_t pose_size_ = 0;
  bool fatal_ = false;
  internal::Caller caller_;  // last, so that its threads end first
};

ChunkRunner::ChunkRunner(Policy& policy, Observe observe, const RunnerOptions& options)
    : state_(std::make_unique<State>(policy, std::move(observe), options)) {}

ChunkRunner::~ChunkRunner() = default;

Tick ChunkRunner::Step(const double* pose, std::size_t size) noexcept { return state_->Step(pose, size); }
void ChunkRunner::Replan() noexcept { state_->Replan(); }
void ChunkRunner::Stop() noexcept { state_->Stop(); }
void ChunkRunner::Resume() noexcept { state_->Resume(); }
void ChunkRunner::Skip(std::size_t rows) noexcept { state_->Skip(rows); }
void ChunkRunner::Reset() noexcept { state_->Reset(); }

}  // namespace evenstep
