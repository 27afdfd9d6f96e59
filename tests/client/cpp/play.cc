// Plays one scenario on the C++ runner. tests/support/cpp.py writes it to stdin, and reads a line for each step and
// for each request.
#include <evenstep/runner.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <string>

#include "forbidden.h"

namespace {

using namespace evenstep;

std::string Word() {
  std::string word;
  if (!(std::cin >> word)) throw std::runtime_error("the script ends early");
  return word;
}

double Number() { return std::stod(Word()); }

std::optional<int> Optional() {
  const int value = Number();
  return value < 0 ? std::nullopt : std::optional(value);
}

template <typename Read>
auto List(Read read) {
  std::vector<decltype(read())> items(Number());
  for (auto& item : items) item = read();
  return items;
}

Column ReadColumn() {
  Column column;
  column.name = Word();
  column.unit = Word();
  column.start = Number();
  column.width = Number();
  for (auto* limit : {&column.lowest, &column.highest, &column.max_velocity, &column.max_jump}) *limit = List(Number);
  return column;
}

struct Answer {
  int delay = 1'000'000;
  StatusCode code = StatusCode::kCancelled;
  std::string reason;
  Chunk chunk;
};

Answer ReadAnswer() {
  Answer answer;
  answer.delay = Number();
  answer.code = static_cast<StatusCode>(Number());
  answer.reason = Word();
  if (answer.code != StatusCode::kOk) return answer;
  answer.chunk.actions = {static_cast<ActionSpace>(Number()), static_cast<std::size_t>(Number()), List(Number)};
  answer.chunk.rate_hz = Number();
  answer.chunk.columns = List(ReadColumn);
  if (Number()) answer.chunk.warnings = {"of something else", "every camera is blank: scripted"};
  if (Number()) answer.chunk.warnings.push_back("so rate_hz is a guess of 30");
  return answer;
}

void Print(const double* values, std::size_t count) {
  std::printf(" |");
  for (std::size_t at = 0; at < count; ++at) std::printf(" %.17g", values[at]);
}

void Print(const Tick& tick) {
  const std::map<std::string, bool> flags = {{"new", tick.new_chunk}, {"hold", tick.holding}, {"error", tick.error},
                                             {"needs_resume", tick.needs_resume}, {"stopped", tick.stopped},
                                             {"warned", *tick.warnings}};
  std::printf("step%s", tick.fatal ? " fatal" : "");
  for (const auto& [name, holds] : flags) {
    if (holds && !tick.fatal) std::printf(" %s", name.c_str());
  }
  Print(tick.action, tick.action ? tick.width : 0);
  Print(tick.ahead, tick.ahead_rows * tick.width);
  std::printf("\n");
}

// Both the runner's policy and its executor.
class Server : public Policy {
 public:
  void Submit(const std::function<void()>& run) {
    const Counting paused(false);
    const Answer answer = next_ < answers_.size() ? answers_[next_++] : Answer();
    waiting_.insert({tick + answer.delay, {tick, answer, run}});
    Deliver(tick);
  }

  void Deliver(int until) {
    for (; !waiting_.empty() && waiting_.begin()->first <= until; waiting_.erase(waiting_.begin())) {
      waiting_.begin()->second.run();
    }
  }

  Chunk Infer(const Observation&, const InferOptions& options) override {
    const Request& request = waiting_.begin()->second;
    std::printf("request %d", request.tick);
    Print(options.committed_actions.values.data(), options.committed_actions.values.size());
    Print(options.previous_actions.values.data(), options.previous_actions.values.size());
    std::printf(" |");
    if (options.inference_delay) std::printf(" %u %u", *options.inference_delay, options.execution_horizon.value());
    std::printf("\n");
    if (request.answer.code != StatusCode::kOk) throw PolicyError(request.answer.code, request.answer.reason, "");
    return request.answer.chunk;
  }

  int tick = 0;

 private:
  struct Request {
    int tick;
    Answer answer;
    std::function<void()> run;
  };

  std::vector<Answer> answers_ = List(ReadAnswer);
  std::size_t next_ = 0;
  std::multimap<int, Request> waiting_;  // by the tick at which each is due
};

void Play() {
  Server server;
  double seconds = 0;
  RunnerOptions options;
  options.blend_ticks = Number();
  options.replan_ticks = Optional();
  options.max_age_ticks = Optional();
  options.hold_after_ticks = Optional();
  options.commit = Number();
  options.guide = Number();
  options.limits = List(ReadColumn);
  options.max_rows = Number();
  options.max_width = Number();
  options.executor = [&server](const std::function<void()>& run) { server.Submit(run); };
  options.on_warning = [](const std::string&) {};
  options.clock = [&seconds] { return seconds; };
  ChunkRunner runner(server, [](const std::vector<double>&) { return Observation(); }, options);
  const std::map<std::string, void (ChunkRunner::*)()> methods = {{"replan", &ChunkRunner::Replan},
                                                                  {"stop", &ChunkRunner::Stop},
                                                                  {"resume", &ChunkRunner::Resume},
                                                                  {"reset", &ChunkRunner::Reset}};
  for (const int length = Number(); server.tick < length; ++server.tick) {
    seconds = Number();
    const std::vector<std::string> names = List(Word);
    const std::vector<double> pose = List(Number);
    server.Deliver(server.tick);
    Tick tick;
    {
      const Counting on(true);
      for (const std::string& name : names) name == "skip" ? runner.Skip(2) : (runner.*methods.at(name))();
      tick = runner.Step(pose.data(), pose.size());
    }
    Print(tick);
    if (tick.fatal) std::cerr << tick.error->reason << ": " << tick.error->message << '\n';
  }
  server.Deliver(2'000'000);
  PrintForbidden();
}

}  // namespace

int main() {
  try {
    Play();
  } catch (const std::invalid_argument& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
