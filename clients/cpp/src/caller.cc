#include "caller.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include "failure.h"
#include "droid.h"
#include "text.h"

namespace evenstep::internal {
namespace {

static_assert(std::atomic<bool>::is_always_lock_free);

template <typename... Parts>
void Require(bool holds, const Parts&... problem) {
  if (!holds) throw PolicyError(StatusCode::kUnknown, kInvalidReply, Text(problem...));
}

void CheckChunk(const Chunk& chunk, const RunnerOptions& options) {
  const Actions& actions = chunk.actions;
  const std::size_t rows = actions.rows(), width = actions.width;
  Require(chunk.rate_hz > 0 && std::isfinite(chunk.rate_hz), "rate_hz: got ", chunk.rate_hz, ", need a number above 0");
  Require(rows && rows * width == actions.values.size(), "actions: got ", actions.values.size(),
          " values, need whole rows of ", width, ", and at least one");
  Require(rows <= options.max_rows && width <= options.max_width, "actions: got ", rows, " rows of ", width,
          " values, but max_rows is ", options.max_rows, " and max_width is ", options.max_width);
  Require(std::all_of(actions.values.begin(), actions.values.end(), [](double each) { return std::isfinite(each); }),
          "actions: got NaN or infinity, need finite values");
  const auto [start, unfaded] = RowLayoutOf(actions.space);
  for (std::size_t index = 0; start && index < rows; ++index) {
    const double* turn = actions[index] + *start;
    Require(width == *start + 4 + unfaded && (turn[0] || turn[1] || turn[2] || turn[3]),
            "actions: need a position, a quaternion that is not zero, and the gripper in each row");
  }
  const ActionSpace space = options.action_space.value_or(actions.space);
  Require(space == actions.space, "action_space: got ", Name(actions.space), " rows, but the runner was made for ",
          Name(space));
  for (const std::string& warning : chunk.warnings) {
    Require(options.rate_hz || warning.find("rate_hz is a guess") == std::string::npos, "rate_hz: ", warning,
            ", or give the runner rate_hz if that guess is right");
  }
  const double rate_hz = options.rate_hz.value_or(chunk.rate_hz);
  Require(std::abs(rate_hz - chunk.rate_hz) <= 1e-3 * std::max(rate_hz, chunk.rate_hz), "rate_hz: got ", chunk.rate_hz,
          ", but the runner was made for ", rate_hz);
}

std::string Joined(const std::vector<std::string>& sentences) {
  std::string text;
  for (const std::string& each : sentences) text += (text.empty() ? "" : "; ") + each;
  return text;
}

}  // namespace

Caller::Caller(Policy& policy, Observe observe, const RunnerOptions& options)
    : policy_(policy), observe_(std::move(observe)), options_(options) {
  if (!observe_) throw std::invalid_argument("observe: got no function, need one that gives an observation");
  try {
    for (Worker& worker : workers_) {
      // Filled rather than reserved, so that the control thread is not the first to touch the pages.
      worker.call.pose.resize(options.max_width);
      worker.call.planned.values.resize(options.commit || options.guide ? options.max_rows * options.max_width : 0);
      worker.run = [this, &worker] { Run(worker.call); };
      if (!options.executor) worker.thread = std::thread([this, &worker] { Serve(worker); });
    }
  } catch (...) {
    Close();
    throw;
  }
}

Caller::~Caller() { Close(); }

void Caller::Close() {
  closing_ = true;
  for (Worker& worker : workers_) {
    worker.call.cancel = true;
    sem_post(&worker.asked);
  }
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

Call& Caller::Start(const double* pose, std::size_t size, Rows planned, ActionSpace space, std::size_t delay) noexcept {
  Worker& worker = *std::find_if(workers_.begin(), workers_.end(), [](Worker& each) { return !each.call.running; });
  Call& call = worker.call;
  call.pose.assign(pose, pose + size);
  call.planned.space = space;
  call.planned.width = planned.width;
  call.planned.values.assign(planned[0], planned[planned.count]);
  call.delay = delay;
  call.cancel = false;
  call.running = true;
  if (options_.executor) {
    options_.executor(worker.run);
  } else {
    sem_post(&worker.asked);
  }
  return call;
}

int Caller::OthersRunning(const Call& call) const noexcept {
  const auto counts = [&call](const Worker& each) { return &each.call != &call && each.call.running; };
  return static_cast<int>(std::count_if(workers_.begin(), workers_.end(), counts));
}

void Caller::Serve(Worker& worker) {
  while (!closing_) {
    if (sem_wait(&worker.asked) == 0 && !closing_) worker.run();  // a signal may end the wait too
  }
}

void Caller::Run(Call& call) noexcept {
  call.failure.reset();
  try {
    Infer(call);
  } catch (const PolicyError& error) {
    call.failure = Failed(error.code(), error.reason().c_str(), "%s", error.what());
  } catch (const std::exception& error) {
    call.failure = Failed(StatusCode::kUnknown, "EXCEPTION", "%s", error.what());
  } catch (...) {
    call.failure = Failed(StatusCode::kUnknown, "EXCEPTION", "something that is no std::exception was thrown");
  }
  call.running = false;
}

void Caller::Infer(Call& call) {
  std::unique_lock lock(observing_);
  const Observation observation = observe_(call.pose);
  lock.unlock();
  InferOptions options = options_.infer;
  options.committed_actions = options.previous_actions = {};
  (options_.guide ? options.previous_actions : options.committed_actions) = call.planned;
  if (options.previous_actions.rows()) {
    options.inference_delay = call.delay;
    options.execution_horizon = call.planned.rows();
  }
  options.cancel = &call.cancel;
  call.chunk = policy_.Infer(observation, options);
  CheckChunk(call.chunk, options_);
  std::vector<Column> columns = call.chunk.columns;
  columns.insert(columns.end(), options_.limits.begin(), options_.limits.end());
  try {
    call.limits = RowLimits(columns, call.chunk.actions.width, call.chunk.rate_hz);
  } catch (const std::invalid_argument& error) {
    Require(false, error.what());
  }
  call.layout = LayoutOf(call.chunk.columns);
  call.warnings = Joined(call.chunk.warnings);
  call.limit_violations = Joined(call.chunk.limit_violations);
  Warn(call.chunk.warnings);
}

// The runner's caller never sees the reply.
void Caller::Warn(const std::vector<std::string>& warnings) {
  const std::lock_guard lock(warning_);
  if (warnings.empty() || warnings == warned_) return;
  warned_ = warnings;
  for (const std::string& warning : warnings) {
    if (options_.on_warning) {
      options_.on_warning(warning);
    } else {
      std::cerr << "evenstep: the server warns: " + warning + "\n";
    }
  }
}

}  // namespace evenstep::internal
