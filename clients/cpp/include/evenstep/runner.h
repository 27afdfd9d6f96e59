// Turns chunks that arrive now and then into one row for every tick of a control loop.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "evenstep/policy.h"

namespace evenstep {

// Why a request failed or is overdue. It is what a `PolicyError` holds, cut to a size that needs no allocation.
struct Failure {
  StatusCode code = StatusCode::kOk;
  char reason[64] = "";
  char message[1024] = "";
};

// What the robot should do now. Its pointers are valid until the next call of any of the runner's methods.
struct Tick {
  const double* action = nullptr;  // `width` values; null means do not move
  const double* ahead = nullptr;   // `ahead_rows` rows planned to follow, one a tick; a new chunk may replace them
  std::size_t ahead_rows = 0;

  // These three are the replies' once `action` has been a row.
  std::size_t width = 0;
  ActionSpace action_space = ActionSpace::kJointPosition;
  double rate_hz = 0;

  bool holding = true;        // there is no new row: `action` repeats the last target, or is null
  bool new_chunk = false;     // this is the first row taken from a chunk
  bool needs_resume = false;  // an outage outlasted `hold_after_ticks`, and nothing moves until `Resume()`
  bool stopped = false;       // `Stop()` was called; the last row has been handed out once `holding` is true too

  const Failure* error = nullptr;  // of the last request until one succeeds, or why the loop is held
  bool fatal = false;              // asking again cannot cure `error`; this tick has no rows, and used none up

  const char* warnings = "";          // of the last reply, cut to the length of a `Failure::message`
  const char* limit_violations = "";  // that the server found in the model's last chunk; the rows handed out have none
};

struct RunnerOptions {
  int blend_ticks = 4;                      // the length of the fade from one chunk to the next
  std::optional<int> replan_ticks;          // also ask once this many rows of a chunk have passed
  std::optional<int> max_age_ticks = 75;    // nothing is used that is later than this; unset accepts any age
  std::optional<int> hold_after_ticks;      // after this many without a new row, nothing moves until `Resume()`
  bool commit = false;                      // send the rows that will run during the wait
  std::optional<ActionSpace> action_space;  // what every reply must be; unset, the episode's first chunk decides
  std::optional<double> rate_hz;            // likewise, but a rate that the server only guessed is a fatal error
  std::vector<Column> limits;               // besides those that replies state

  // For every request. The runner sets `cancel`, the committed and previous actions, the delay and the horizon itself.
  InferOptions infer;

  // The largest chunk, for which memory is set aside at the start. A larger one is a fatal error.
  std::size_t max_rows = 256, max_width = 64;

  // Gets a reply's warnings on a background thread, once until they change. By default they go to std::cerr.
  std::function<void(const std::string&)> on_warning;

  // For simulators. `Step` calls both, so it is only as fit for real time as they are.
  // `executor` replaces the background threads: it is handed each request, and runs it once, at the tick when its
  // answer should come, and never after the runner is gone. Time is then only ticks, unless there is a `clock`.
  std::function<void(const std::function<void()>& request)> executor;
  std::function<double()> clock;  // in seconds

  // In place of `commit`: draw the answer toward the rows of the wait, and ever less toward those of the fade.
  bool guide = false;
};

// Makes a request's observation, on a background thread, where it may allocate and wait. `pose` is what `Step` was
// given on the tick that asked. Two calls never overlap. What it throws counts as the request's failure.
using Observe = std::function<Observation(const std::vector<double>& pose)>;

// Follows the rules of the Python client's `ChunkRunner`. Call its methods from one thread. None of them allocates,
// takes a lock or waits, so that may be a real-time thread; the constructor and the destructor do all three.
class ChunkRunner {
 public:
  // `policy` must outlive the runner. Throws std::invalid_argument for a bad option. The background threads inherit
  // the priority and the processors of the thread that calls this.
  ChunkRunner(Policy& policy, Observe observe, const RunnerOptions& options = {});
  ~ChunkRunner();  // cancels the requests in flight, and waits for them

  // Call it once a tick of the policy's rate. `pose` is where the robot is, laid out as a row, with NaN for a value
  // that is not measured. DROID's gripper may be left off. With no pose, fades start from the last target.
  [[nodiscard]] Tick Step(const double* pose = nullptr, std::size_t size = 0) noexcept;

  // For a new sentence: the next step asks again, and the robot follows the old plan until that answer comes.
  void Replan() noexcept;

  // Slows to rest along the plan over `blend_ticks`, and asks for nothing until `Resume()` or `Reset()`. Keep calling
  // `Step`. Motions end at once, since they are never faded. This is not an emergency stop.
  void Stop() noexcept;

  // Ends a `Stop()`, or a hold that `Tick::needs_resume` reports, and goes on from wherever the robot is then seen.
  void Resume() noexcept;

  // Counts the first `rows` of the last `Tick::ahead` as executed: a controller ran them while `Step` was late.
  void Skip(std::size_t rows) noexcept;

  // Starts an episode: forgets the plan and any answer still to come. Also call it after moving the robot.
  void Reset() noexcept;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace evenstep
