// An example of the library: a controller that observes, asks for a chunk, and executes it at the policy's rate.

#include <evenstep/client.h>
#include <evenstep/runner.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

using Flags = std::map<std::string, std::string>;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kJointCount = 7, kWidth = kJointCount + 1;  // the gripper is last
constexpr char kUsage[] =
    "usage: controller --image FILE --prompt TEXT --joints 'Q1 ... Q7' [--gripper 0] [--server 127.0.0.1:50051]\n"
    "                  [--chunks 1 | --seconds N] [--seed N] [--timeout SECONDS] [--on-limit refuse|clamp|report]\n"
    "                  [--tls-ca FILE [--tls-cert FILE --tls-key FILE]]\n"
    "--chunks waits for each chunk; --seconds keeps moving while the next is computed.\n"
    "A token is read from EVENSTEP_TOKEN.\n";

Flags ParseFlags(int argc, char** argv) {
  Flags flags = {{"--server", "127.0.0.1:50051"}, {"--gripper", "0"}, {"--chunks", "1"}, {"--timeout", "10"},
                 {"--on-limit", "refuse"}, {"--image", ""}, {"--prompt", ""}, {"--joints", ""}, {"--seed", ""},
                 {"--tls-ca", ""}, {"--tls-cert", ""}, {"--tls-key", ""}, {"--seconds", ""}};
  for (int i = 1; i < argc; i += 2) {
    const std::string name = argv[i];
    if (!flags.count(name)) throw std::invalid_argument(name + ": unknown flag; see --help");
    if (i + 1 == argc) throw std::invalid_argument(name + ": need a value");
    flags[name] = argv[i + 1];
  }
  for (const std::string name : {"--image", "--prompt", "--joints"}) {
    if (flags[name].empty()) throw std::invalid_argument(name + ": missing; see --help");
  }
  return flags;
}

std::vector<double> Numbers(const Flags& flags, const std::string& name, size_t count, double low, double high,
                            bool whole = false) {
  std::string text = flags.at(name);
  std::replace(text.begin(), text.end(), ',', ' ');
  std::istringstream words(text);
  std::vector<double> values;
  bool valid = true;
  for (std::string word; words >> word;) {
    char* end = nullptr;
    const double value = values.emplace_back(std::strtod(word.c_str(), &end));
    valid = valid && *end == '\0' && low <= value && value <= high && (!whole || value == std::floor(value));
  }
  if (valid && values.size() == count) return values;
  std::ostringstream problem;
  problem.precision(10);
  problem << name << ": got '" << flags.at(name) << "', need " << count << (whole ? " whole" : "")
          << (count == 1 ? " number" : " numbers") << " from " << low << " to " << high;
  throw std::invalid_argument(problem.str());
}

// Replace this with your robot. It shows one picture, prints each target, and assumes that it got there.
class PrintingArm {
 public:
  explicit PrintingArm(const Flags& flags) : prompt_(flags.at("--prompt")) {
    std::ifstream file(flags.at("--image"), std::ios::binary);
    std::ostringstream content;
    if (!(content << file.rdbuf())) throw std::invalid_argument("--image: cannot read " + flags.at("--image"));
    picture_ = evenstep::Image::FromEncoded(content.str());
    pose_ = Numbers(flags, "--joints", kJointCount, -7, 7);
    pose_.push_back(Numbers(flags, "--gripper", 1, 0, 1)[0]);
  }

  const std::vector<double>& pose() const { return pose_; }

  // The runner calls this on a background thread, so it reads nothing that `MoveTo` writes.
  evenstep::Observation Observe(const std::vector<double>& pose) const {
    evenstep::Observation observation;
    observation.prompt = prompt_;
    observation.composite_image = picture_;
    observation.state.joint_positions_rad.assign(pose.begin(), pose.begin() + kJointCount);
    observation.state.gripper_closed_fraction = pose[kJointCount];
    return observation;
  }

  void MoveTo(const double* row) {
    for (std::size_t at = 0; at < kWidth; ++at) std::printf(at < kJointCount ? "%.9g " : "%.9g\n", row[at]);
    std::fflush(stdout);
    pose_.assign(row, row + kWidth);
    pose_[kJointCount] = std::clamp(pose_[kJointCount], 0.0, 1.0);
  }

 private:
  std::string prompt_;
  evenstep::Image picture_;
  std::vector<double> pose_;
};

evenstep::ClientOptions ClientOptions(const Flags& flags) {
  const auto given = [](const std::string& text) { return text.empty() ? std::nullopt : std::optional(text); };
  evenstep::ClientOptions options;
  options.addresses = {flags.at("--server")};
  options.timeout_s = Numbers(flags, "--timeout", 1, 0.001, 86400)[0];
  const char* token = std::getenv("EVENSTEP_TOKEN");
  if (token && std::string(token).find_first_not_of(" \t\r\n") != std::string::npos) options.token = token;
  options.tls_ca = given(flags.at("--tls-ca"));
  options.tls_cert = given(flags.at("--tls-cert"));
  options.tls_key = given(flags.at("--tls-key"));
  if ((options.tls_cert || options.tls_key) && !(options.tls_cert && options.tls_key && options.tls_ca)) {
    throw std::invalid_argument("a client certificate needs --tls-cert, --tls-key and --tls-ca");
  }
  return options;
}

evenstep::InferOptions InferOptions(const Flags& flags) {
  using evenstep::OnLimit;
  const std::map<std::string, OnLimit> modes = {
      {"report", OnLimit::kReport}, {"clamp", OnLimit::kClamp}, {"refuse", OnLimit::kRefuse}};
  const std::string& mode = flags.at("--on-limit");
  if (!modes.count(mode)) throw std::invalid_argument("--on-limit: got '" + mode + "', need refuse, clamp or report");
  evenstep::InferOptions options;
  options.on_limit = modes.at(mode);
  if (!flags.at("--seed").empty()) {
    options.seed = static_cast<uint32_t>(Numbers(flags, "--seed", 1, 0, UINT32_MAX, true)[0]);
  }
  return options;
}

// Before every move: another server may have taken the address since the last call.
void RequireJointPositions(std::optional<evenstep::ActionSpace> space, std::size_t width = kWidth) {
  const char* names[] = {"UNSPECIFIED", "JOINT_POSITION", "END_EFFECTOR_POSE", "ABSOLUTE", "RELATIVE", "UNKNOWN"};
  if (space != evenstep::ActionSpace::kJointPosition) {
    const std::string name = names[space ? static_cast<int>(*space) : 0];
    throw std::runtime_error("the policy's actions are ACTION_SPACE_" + name + ", need joint positions");
  }
  if (width != kWidth) throw std::runtime_error("the policy's actions are not for a 7-joint arm");
}

// Timed from now, not from the start: catching up after a stall would exceed the speed limits.
auto NextTick(double rate_hz) { return std::chrono::steady_clock::now() + Seconds(1 / rate_hz); }

void ExecuteOneChunk(evenstep::PolicyClient& client, const evenstep::InferOptions& options, PrintingArm& arm) {
  const evenstep::Chunk chunk = client.Infer(arm.Observe(arm.pose()), options);
  RequireJointPositions(chunk.actions.space, chunk.actions.width);
  for (const std::string& warning : chunk.warnings) std::cerr << "warning: " << warning << '\n';
  if (chunk.AllCamerasAreBlank()) throw std::runtime_error("every camera is blank, so the actions are not executed");
  for (const std::string& violation : chunk.limit_violations) {
    std::cerr << (chunk.clamped ? "clamped: " : "warning: ") << violation << '\n';
  }
  for (std::size_t row = 0; row < chunk.actions.rows(); ++row) {
    const auto next_tick = NextTick(chunk.rate_hz);
    arm.MoveTo(chunk.actions[row]);
    std::this_thread::sleep_until(next_tick);
  }
}

// The seconds count from the first row. From then on the arm holds through an outage, and goes on after it.
void KeepMoving(evenstep::PolicyClient& client, const evenstep::InferOptions& infer, PrintingArm& arm, double seconds) {
  evenstep::RunnerOptions options;
  options.infer = infer;
  evenstep::ChunkRunner runner(client, [&arm](const std::vector<double>& pose) { return arm.Observe(pose); }, options);
  std::string reported;
  for (long long ticks = 0;;) {
    const evenstep::Tick tick = runner.Step(arm.pose().data(), kWidth);
    const auto next_tick = NextTick(tick.rate_hz);
    if (tick.fatal || (tick.error && !ticks)) {
      throw evenstep::PolicyError(tick.error->code, tick.error->reason, tick.error->message);
    }
    if (tick.error && reported != tick.error->reason) std::cerr << "warning: " << tick.error->message << '\n';
    reported = tick.error ? tick.error->reason : "";
    if (tick.action) {
      RequireJointPositions(tick.action_space, tick.width);
      arm.MoveTo(tick.action);
    }
    if (tick.stopped && tick.holding) return;
    if ((ticks || tick.action) && ++ticks >= seconds * tick.rate_hz) runner.Stop();
    std::this_thread::sleep_until(next_tick);
  }
}

void Run(const Flags& flags) {
  const int chunks = static_cast<int>(Numbers(flags, "--chunks", 1, 1, 1e9, true)[0]);
  const double seconds = flags.at("--seconds").empty() ? 0 : Numbers(flags, "--seconds", 1, 0.001, 1e9)[0];
  if (seconds && chunks > 1) throw std::invalid_argument("--chunks and --seconds: got both, need one");
  const evenstep::InferOptions options = InferOptions(flags);
  PrintingArm arm(flags);
  evenstep::PolicyClient client(ClientOptions(flags));
  RequireJointPositions(client.Info().action_space);
  if (seconds) return KeepMoving(client, options, arm, seconds);
  for (int done = 0; done < chunks; ++done) ExecuteOneChunk(client, options, arm);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 2 && std::string(argv[1]) == "--help") {
    std::cout << kUsage;
    return 0;
  }
  // After an error no further target is sent, so a position-controlled arm holds its last one.
  try {
    Run(ParseFlags(argc, argv));
    return 0;
  } catch (const evenstep::PolicyError& error) {
    std::cerr << "error: " << error.reason() << ": " << error.what() << " (gRPC status "
              << static_cast<int>(error.code()) << ")\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
