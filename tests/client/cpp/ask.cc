// Makes one call of the client for each word on stdin, and prints a line for each.
#include <algorithm>
#include <iostream>

#include "settings.h"

namespace {

using namespace evenstep;

void Infer(PolicyClient& client, const Settings& settings) {
  Observation observation = settings.Observation();
  InferOptions options;
  options.seed = settings.Number("seed");
  options.committed_actions.values = settings.List<double>("committed");
  options.committed_actions.width = settings.Number("committed_width").value_or(0);
  options.committed_actions.space = static_cast<ActionSpace>(settings.Number("committed_space").value_or(3));
  if (settings.Text("everything")) {
    options.num_steps = 3;
    options.guidance = 1.5;
    options.shift = 2;
    options.on_limit = OnLimit::kClamp;
    observation.history = {{{}, {}, {1, 2, 3, 4, 5, 6, 7}, {{1, 2, 3, 0, 0, 0.6, 0.8}}, 0.25}};
    observation.robot_id = "arm";
    observation.episode_id = "first";
    observation.capture_time_s = 1000.5;
  }
  if (settings.Text("sampled")) {
    options.noise = Noise{1, 2, {0.5, -1, 2, 3}};
    options.num_samples = 2;
    options.previous_actions = {ActionSpace::kAbsolute, 2, {1, 2, 3, 4}};
    options.inference_delay = 0;
    options.execution_horizon = 5;
    options.prefix_attention_schedule = Schedule::kExp;
    options.max_guidance_weight = 2.5;
  }
  const Chunk chunk = client.Infer(observation, options);
  std::cout << "ok " << chunk.policy_id << '/' << Name(chunk.actions.space) << '/' << chunk.rate_hz;
  std::cout << '/' << chunk.seed;
  for (double value : chunk.actions.values) std::cout << ' ' << value;
  for (const Sample& sample : chunk.samples) {
    std::cout << " | " << sample.actions.values.back() << ' ' << sample.limit_violations.size();
    std::cout << ' ' << sample.clamped;
  }
  if (!chunk.spread.empty()) std::cout << " | " << chunk.spread.size() << ' ' << chunk.spread.back();
}

void Info(PolicyClient& client) {
  const PolicyInfo info = client.Info();
  std::cout << "ok " << info.policy_id << ' ' << info.chunk_size << ' ' << info.robot.width;
  for (const Camera& camera : info.robot.cameras) std::cout << ' ' << camera.name << (camera.optional ? "?" : "");
  if (info.robot.state_width) std::cout << " state:" << info.robot.state_width;
  for (const Column& column : info.robot.columns) {
    std::cout << ' ' << column.name << '@' << column.start;
    if (!column.max_velocity.empty()) std::cout << '<' << column.max_velocity[0];
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const Settings settings(argc, argv);
  PolicyClient client(settings.Client());
  std::cout.precision(9);
  for (std::string call; std::cin >> call; std::cout << std::endl) {
    try {
      if (call == "infer") Infer(client, settings);
      if (call == "info") Info(client);
      if (call == "wait") client.WaitUntilReady(settings.Number("timeout")), std::cout << "ok";
    } catch (const PolicyError& error) {
      std::string message = error.what();
      std::replace(message.begin(), message.end(), '\n', ' ');
      std::cout << Name(error.code()) << ' ' << error.reason() << ' ' << message;
    }
  }
} catch (const std::invalid_argument& error) {
  std::cout << "invalid_argument " << error.what() << std::endl;
}
