// The gRPC client. Its calls wait for the network, so keep them off a real-time thread.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "evenstep/policy.h"

namespace evenstep {

struct ClientOptions {
  // "host:port". Several servers share the calls and stand in for each other.
  std::vector<std::string> addresses = {"127.0.0.1:50051"};
  std::optional<double> timeout_s;              // for each call, retries included; set one on a robot
  std::optional<std::string> token;             // sent in the clear without TLS
  std::optional<std::string> pinned_policy_id;  // only a server that reports this `policy_id` gives actions

  // Any of these turns TLS on.
  bool tls = false;                              // trusts the public authorities
  std::optional<std::string> tls_ca;             // the path of a PEM file with the authority to trust instead
  std::optional<std::string> tls_cert, tls_key;  // the paths of this client's PEM files, for mutual TLS
  std::optional<std::string> tls_server_name;    // what certificates must name; by default the first address's host

  std::optional<std::string> policy = {};  // the name of the one to ask, on a server that has several
};

struct Camera {
  std::string name;
  int tile_height_px = 0, tile_width_px = 0;  // 0 where the first camera's own size decides
  bool optional = false;                      // an observation may lack it
};

// What a client must send, and what it gets back.
struct Robot {
  std::string name;
  std::vector<Camera> cameras;
  std::vector<Column> columns;  // of an action, and of the state
  std::size_t width = 0;        // of all columns together
  std::size_t state_rows = 0;   // states that an observation must hold, the present one included
  std::size_t state_width = 0;  // of a state that has no columns, and is sent whole; 0 where it has an action's
};

struct PolicyInfo {
  std::string policy_id, policy_fingerprint;
  std::string family, checkpoint, backend, precision, device, server_version;
  std::vector<std::string> failed_parity_graphs;  // unless this is empty, answers may be wrong
  std::optional<ActionSpace> action_space;        // unset if the server has no policy, or one of a newer kind
  double rate_hz = 0;
  std::size_t chunk_size = 0;
  Robot robot;
  std::string policy = {};                      // its name
  std::vector<std::uint32_t> noise_shape = {};  // rows and width; empty if it takes no noise, samples or guidance
};

// A connection to one server or several. Threads may share it. A failed call throws `PolicyError`.
class PolicyClient : public Policy {
 public:
  // Throws std::invalid_argument for a bad option, and `PolicyError` if no name in a list resolves.
  explicit PolicyClient(const ClientOptions& options = {});
  ~PolicyClient() override;

  // A chunk that it returns has at least one row, and only finite values.
  Chunk Infer(const Observation& observation, const InferOptions& options = {}) override;

  // Describes the policy that `ClientOptions` names, or else the server's default.
  PolicyInfo Info(std::optional<double> timeout_s = {});

  // Waits until a server is up and warm. The client's own timeout does not apply.
  void WaitUntilReady(std::optional<double> timeout_s = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace evenstep
