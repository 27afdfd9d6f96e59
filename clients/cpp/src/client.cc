// Each call's timeout, its pin, and whether to try it again.
#include "evenstep/client.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <thread>

#include "channel.h"
#include "heartbeat.h"
#include "messages.h"
#include "text.h"

namespace evenstep {
namespace {

using internal::Text;
using Seconds = std::chrono::duration<double>;

constexpr double kMaxTimeoutS = 1e7;
constexpr std::size_t kMaxPinLength = 64;
constexpr double kRetryPausesS[] = {0.02, 0.06, 0.18, 0.5, 1.0};
constexpr int kTriesPerServer = 4;  // other calls take turns too, and one address may lead to several replicas
constexpr double kReadyPollS = 0.1;
constexpr char kMismatch[] = "POLICY_MISMATCH";
constexpr char kUnknownPolicy[] = "UNKNOWN_POLICY";
constexpr char kServing[] = "\x08\x01";  // HealthCheckResponse{status: SERVING}

// Empty if there is none. An empty pin or name would choose nothing, so it is refused.
std::string OptionProblem(std::optional<double> timeout_s, const std::optional<std::string>& pin = {},
                          const std::optional<std::string>& policy = {}) {
  if (timeout_s && !(0 < *timeout_s && *timeout_s <= kMaxTimeoutS)) {
    return Text("timeout_s: got ", *timeout_s, ", need seconds above 0 and up to ", kMaxTimeoutS, ", or none");
  }
  if (pin && (pin->empty() || pin->size() > kMaxPinLength)) {
    return Text("pinned_policy_id: got '", pin->substr(0, 40), "', need the policy_id that a server reports");
  }
  if (policy && policy->empty()) return "policy: got '', need the name of one of the server's policies, or none";
  return "";
}

// A server from before names answers with its only policy, whichever was asked for.
void CheckName(const std::optional<std::string>& asked, const std::string& answered) {
  if (!asked || *asked == (answered.empty() ? "default" : answered)) return;
  const std::string has = answered.empty() ? "its only one; upgrade it" : answered;
  throw PolicyError(StatusCode::kNotFound, kUnknownPolicy,
                    "policy: got '" + *asked + "', and the server answered with " + has);
}

// Such a server also ignores the options that came with the names.
void CheckTaken(const InferOptions& options, const std::string& answered) {
  const char* ignored = options.noise                              ? "noise"
                        : options.num_samples                      ? "num_samples"
                        : !options.previous_actions.values.empty() ? "previous_actions"
                                                                   : nullptr;
  if (!ignored || !answered.empty()) return;
  throw PolicyError(StatusCode::kUnimplemented, "UNIMPLEMENTED",
                    Text(ignored, ": the server is too old to take it; upgrade it"));
}

void RefuseInput(const std::string& problem) {
  if (!problem.empty()) throw PolicyError(StatusCode::kInvalidArgument, "INVALID_INPUT", problem);
}

class Deadline {
 public:
  explicit Deadline(std::optional<double> timeout_s) : timeout_s_(timeout_s) {}

  std::optional<double> left_s() const {
    if (!timeout_s_) return std::nullopt;
    return *timeout_s_ - Seconds(std::chrono::steady_clock::now() - started_).count();
  }

  bool Allows(double pause_s) const { return !timeout_s_ || *left_s() > pause_s; }

 private:
  std::optional<double> timeout_s_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

// gRPC has already retried what a status code alone can decide. It cannot tell the INTERNAL with which Ray Serve
// reports a dead replica from the server's own, which has a reason and would only happen again.
template <typename Attempt>
auto WithRetries(const Deadline& deadline, int servers, const std::atomic<bool>* cancel, const Attempt& attempt) {
  int mismatches = 0;
  const double* pause_s = kRetryPausesS;
  while (true) {
    try {
      return attempt();
    } catch (const PolicyError& error) {
      if (cancel && *cancel) throw;
      const bool may_be_elsewhere = error.reason() == kMismatch || error.reason() == kUnknownPolicy;
      if (may_be_elsewhere && ++mismatches < kTriesPerServer * servers && deadline.Allows(0)) continue;
      if (error.reason() != "INTERNAL" || pause_s == std::end(kRetryPausesS) || !deadline.Allows(*pause_s)) throw;
      std::this_thread::sleep_for(Seconds(*pause_s++));
    }
  }
}

}  // namespace

struct PolicyClient::State {
  explicit State(const ClientOptions& given) : options(given), channel(given), heartbeat(channel) {}

  const ClientOptions options;
  internal::Channel channel;
  internal::Heartbeat heartbeat;
};

PolicyClient::PolicyClient(const ClientOptions& options) {
  const std::string problem = OptionProblem(options.timeout_s, options.pinned_policy_id, options.policy);
  if (!problem.empty()) throw std::invalid_argument(problem);
  state_ = std::make_unique<State>(options);
}

PolicyClient::~PolicyClient() = default;

Chunk PolicyClient::Infer(const Observation& observation, const InferOptions& given) {
  InferOptions options = given;
  if (!options.timeout_s) options.timeout_s = state_->options.timeout_s;
  if (!options.pinned_policy_id) options.pinned_policy_id = state_->options.pinned_policy_id;
  if (!options.policy) options.policy = state_->options.policy;
  const std::optional<std::string>& pin = options.pinned_policy_id;
  RefuseInput(OptionProblem(options.timeout_s, pin, options.policy));
  const Deadline deadline(options.timeout_s);
  const std::string request = internal::WriteRequest(observation, options);
  return WithRetries(deadline, state_->channel.servers(), options.cancel, [&] {
    Chunk chunk = internal::ReadChunk(
        state_->channel.Call("/evenstep.v1.PolicyService/Infer", request, deadline.left_s(), options.cancel));
    CheckName(options.policy, chunk.policy);
    if (pin && *pin != chunk.policy_id) {  // a server from before pinning ignores it
      const std::string has = chunk.policy_id.empty() ? "no policy_id" : chunk.policy_id;
      throw PolicyError(StatusCode::kFailedPrecondition, kMismatch,
                        "the request is pinned to policy " + *pin + ", and the server has " + has);
    }
    CheckTaken(options, chunk.policy);
    return chunk;
  });
}

PolicyInfo PolicyClient::Info(std::optional<double> timeout_s) {
  RefuseInput(OptionProblem(timeout_s));
  const Deadline deadline(timeout_s ? timeout_s : state_->options.timeout_s);
  const std::string request = internal::WriteInfoRequest(state_->options.policy.value_or(""));
  return WithRetries(deadline, state_->channel.servers(), nullptr, [&] {
    PolicyInfo info = internal::ReadInfo(
        state_->channel.Call("/evenstep.v1.PolicyService/GetPolicyInfo", request, deadline.left_s(), nullptr));
    CheckName(state_->options.policy, info.policy);
    return info;
  });
}

void PolicyClient::WaitUntilReady(std::optional<double> timeout_s) {
  RefuseInput(OptionProblem(timeout_s));
  const Deadline deadline(timeout_s);
  while (true) {
    std::string state = "it reports that it is not serving";
    try {
      const double patience_s = std::clamp(deadline.left_s().value_or(1), kReadyPollS, 1.0);
      if (state_->channel.Call(internal::kHealthCheck, "", patience_s, nullptr) == kServing) return;
    } catch (const PolicyError& error) {
      if (error.code() != StatusCode::kUnavailable && error.code() != StatusCode::kDeadlineExceeded) throw;
      state = Text("it does not answer (", error.what(), ")");
    }
    if (!deadline.Allows(0)) {
      std::string where;
      for (const std::string& address : state_->options.addresses) where += (where.empty() ? "" : " or ") + address;
      throw PolicyError(StatusCode::kDeadlineExceeded, "NOT_READY",
                        Text("the server at ", where, " was not ready within ", *timeout_s, " s: ", state));
    }
    std::this_thread::sleep_for(Seconds(kReadyPollS));
  }
}

}  // namespace evenstep
