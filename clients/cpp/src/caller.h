// The runner's calls to its policy. This is the only place where the control thread meets another.
#pragma once

#include <semaphore.h>

#include <array>
#include <atomic>
#include <mutex>
#include <thread>

#include "evenstep/runner.h"
#include "row_limits.h"
#include "rows.h"

namespace evenstep::internal {

// One request and its outcome. While `running`, all but `cancel` belongs to a background thread, and otherwise to the
// control thread. Only the background thread allocates or frees any of it.
struct Call {
  std::atomic<bool> running{false}, cancel{false};

  std::vector<double> pose;  // these two have their capacity from the start
  Actions planned;           // to commit, or to guide by
  std::size_t delay = 0;     // how many of those rows will run during the wait

  std::optional<Failure> failure;  // or else:
  Chunk chunk;                     // sound in itself, and of the size and kind that the options allow
  std::vector<Limit> limits;
  std::string layout, warnings, limit_violations;  // the chunk's, each as one text
};

class Caller {
 public:
  static constexpr int kMaxLeftCalls = 3;  // unanswered and no longer wanted

  Caller(Policy& policy, Observe observe, const RunnerOptions& options);
  ~Caller();

  // At most `kMaxLeftCalls` may be running. The caller must be done with every call that is not.
  Call& Start(const double* pose, std::size_t size, Rows planned, ActionSpace space, std::size_t delay) noexcept;

  // How many calls besides this one are running.
  int OthersRunning(const Call& call) const noexcept;

 private:
  struct Worker {
    Worker() { sem_init(&asked, 0, 0); }
    ~Worker() { sem_destroy(&asked); }

    Call call;
    std::function<void()> run;
    sem_t asked;  // posting one takes no lock, as signalling a condition variable may
    std::thread thread;
  };

  void Serve(Worker& worker);
  void Close();
  void Run(Call& call) noexcept;
  void Infer(Call& call);
  void Warn(const std::vector<std::string>& warnings);

  Policy& policy_;
  const Observe observe_;
  const RunnerOptions& options_;
  std::mutex observing_, warning_;  // among the background threads
  std::vector<std::string> warned_;
  std::atomic<bool> closing_{false};
  std::array<Worker, kMaxLeftCalls + 1> workers_;
};

}  // namespace evenstep::internal
