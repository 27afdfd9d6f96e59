// A policy: an observation in, a chunk of actions out.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "evenstep/error.h"
#include "evenstep/observation.h"

namespace evenstep {

// What rows command. The first three are targets. The last two are motions, which must never be repeated.
enum class ActionSpace {
  kJointPosition = 1,  // DROID's 7 joint angles, then the gripper
  kEndEffectorPose,    // DROID's position, quaternion x, y, z, w, and gripper
  kAbsolute,
  kRelative,
  kUnknown,
};

// As the Python client has it: "joint_pos", "midtrain", "absolute", "relative" or "unknown".
const char* Name(ActionSpace space) noexcept;

constexpr bool AreTargets(ActionSpace space) noexcept { return space <= ActionSpace::kAbsolute; }

// What to do with a chunk beyond the robot's limits. The stricter of this and the server's setting holds.
enum class OnLimit { kReport = 1, kClamp, kRefuse };

// Adjacent values of a row that mean one thing. Each limit has `width` values, or none if there is no such limit.
struct Column {
  std::string name;
  std::size_t start = 0, width = 0;
  std::string unit;
  std::vector<double> lowest, highest;
  std::vector<double> max_velocity, max_acceleration, max_jerk;  // per second, squared and cubed
  std::vector<double> max_jump;                                  // from the measured state to a first row
};

struct Actions {
  ActionSpace space = ActionSpace::kUnknown;
  std::size_t width = 0;
  std::vector<double> values;  // row after row

  std::size_t rows() const noexcept { return width ? values.size() / width : 0; }
  const double* operator[](std::size_t row) const noexcept { return values.data() + row * width; }
};

// One of several chunks for one observation.
struct Sample {
  Actions actions;
  std::vector<std::string> limit_violations;
  bool clamped = false;
};

struct Chunk {
  Actions actions;  // the first row is for the tick after the observation
  double rate_hz = 0;
  std::vector<Column> columns;  // with the limits that the server checked
  std::uint32_t seed = 0;
  std::string policy_id, policy_fingerprint, request_id;
  std::vector<std::string> limit_violations;  // the worst of each kind, for people
  bool clamped = false;
  std::vector<std::string> warnings;
  double server_time_s = 0;  // from the request's arrival to its reply
  std::string policy = {};   // the name of the one that answered

  // With `num_samples`. The first sample is `actions`.
  std::vector<Sample> samples;
  std::vector<double> spread;  // the standard deviation of each of `actions.values` over the samples

  // Whether the server warns so. The actions must then not be executed.
  bool AllCamerasAreBlank() const noexcept {
    for (const std::string& warning : warnings) {
      if (warning.find("every camera is blank") != std::string::npos) return true;
    }
    return false;
  }
};

// Where the sampler starts. `PolicyInfo::noise_shape` gives the rows and the width.
struct Noise {
  std::uint32_t rows = 0, width = 0;
  std::vector<float> values;  // row after row, and one such block for each sample
};

// How the pull toward the previous actions falls from the delay to the horizon.
enum class Schedule { kLinear = 1, kExp, kOnes, kZeros };

// One that is left unset is the client's choice, or else the server's.
struct InferOptions {
  std::optional<std::uint32_t> seed;
  std::optional<double> timeout_s;  // retries included
  std::optional<std::uint32_t> num_steps;
  std::optional<double> guidance, shift;
  std::optional<OnLimit> on_limit;
  std::optional<std::string> pinned_policy_id;
  Actions committed_actions;                  // rows that will run during the wait, for the answer to continue
  const std::atomic<bool>* cancel = nullptr;  // once another thread sets it, the call soon fails as CANCELLED
  std::optional<std::string> policy = {};     // the name of the one to ask

  std::optional<Noise> noise;                // in place of the seed's
  std::optional<std::uint32_t> num_samples;  // sample i is the answer for seed + i

  // Guided real-time chunking, in place of `committed_actions`.
  Actions previous_actions;                        // what is left of the last chunk, for the answer to stay near
  std::optional<std::uint32_t> inference_delay;    // how many of them will run during the wait; required with them
  std::optional<std::uint32_t> execution_horizon;  // the first row that is free
  std::optional<Schedule> prefix_attention_schedule;
  std::optional<double> max_guidance_weight;
};

// `PolicyClient` is one. Write your own to wrap it, or to test a controller without a server.
class Policy {
 public:
  virtual ~Policy() = default;

  // Throws `PolicyError`. A `ChunkRunner` may call it from up to four threads at once.
  virtual Chunk Infer(const Observation& observation, const InferOptions& options = {}) = 0;
};

}  // namespace evenstep
