#include "messages.h"

#include <algorithm>
#include <cmath>

#include "droid.h"
#include "evenstep/v1/policy.pb.h"
#include "text.h"

namespace evenstep::internal {
namespace {

static_assert(static_cast<int>(ActionSpace::kJointPosition) == v1::ACTION_SPACE_JOINT_POSITION &&
              static_cast<int>(ActionSpace::kEndEffectorPose) == v1::ACTION_SPACE_END_EFFECTOR_POSE &&
              static_cast<int>(ActionSpace::kAbsolute) == v1::ACTION_SPACE_ABSOLUTE &&
              static_cast<int>(ActionSpace::kRelative) == v1::ACTION_SPACE_RELATIVE &&
              static_cast<int>(ActionSpace::kUnknown) == v1::ACTION_SPACE_UNKNOWN);
static_assert(static_cast<int>(OnLimit::kReport) == v1::ON_LIMIT_REPORT &&
              static_cast<int>(OnLimit::kClamp) == v1::ON_LIMIT_CLAMP &&
              static_cast<int>(OnLimit::kRefuse) == v1::ON_LIMIT_REFUSE);
static_assert(static_cast<int>(Schedule::kLinear) == v1::PREFIX_ATTENTION_SCHEDULE_LINEAR &&
              static_cast<int>(Schedule::kExp) == v1::PREFIX_ATTENTION_SCHEDULE_EXP &&
              static_cast<int>(Schedule::kOnes) == v1::PREFIX_ATTENTION_SCHEDULE_ONES &&
              static_cast<int>(Schedule::kZeros) == v1::PREFIX_ATTENTION_SCHEDULE_ZEROS);

constexpr double kYear2106 = 4294967296.0;  // the server leaves out later times

template <typename Time>  // a Duration or a Timestamp
void WriteTime(Time& message, double seconds) {
  const long long nanoseconds = std::max(1LL, std::llround(seconds * 1e9));
  message.set_seconds(nanoseconds / 1'000'000'000);
  message.set_nanos(static_cast<int>(nanoseconds % 1'000'000'000));
}

void WriteImage(v1::Image& message, const Image& image) {
  if (image.is_encoded()) return message.set_encoded(image.bytes());
  message.mutable_raw()->set_width_px(image.width());
  message.mutable_raw()->set_height_px(image.height());
  message.mutable_raw()->set_rgb(image.bytes());
}

void WritePose(v1::Pose& message, const double* row) {
  message.mutable_position()->set_x_m(row[0]);
  message.mutable_position()->set_y_m(row[1]);
  message.mutable_position()->set_z_m(row[2]);
  message.mutable_orientation()->set_x(row[3]);
  message.mutable_orientation()->set_y(row[4]);
  message.mutable_orientation()->set_z(row[5]);
  message.mutable_orientation()->set_w(row[6]);
}

void WriteState(v1::RobotState& message, const RobotState& state) {
  message.mutable_values()->Add(state.values.begin(), state.values.end());
  for (const auto& [name, values] : state.columns) {
    v1::NamedValues& column = *message.add_columns();
    column.set_name(name);
    column.mutable_values()->Add(values.begin(), values.end());
  }
  message.mutable_joint_positions_rad()->Add(state.joint_positions_rad.begin(), state.joint_positions_rad.end());
  if (state.end_effector_pose) WritePose(*message.mutable_end_effector_pose(), state.end_effector_pose->data());
  if (state.gripper_closed_fraction) message.set_gripper_closed_fraction(*state.gripper_closed_fraction);
}

void WriteObservation(v1::Observation& message, const Observation& observation) {
  if (observation.prompt) message.set_prompt(*observation.prompt);
  if (!observation.composite_image.empty()) WriteImage(*message.mutable_composite_image(), observation.composite_image);
  for (const auto& [name, image] : observation.images) {
    if (image.empty()) continue;
    v1::NamedImage& named = *message.add_images();
    named.set_name(name);
    WriteImage(*named.mutable_image(), image);
  }
  WriteState(*message.mutable_state(), observation.state);
  for (const RobotState& state : observation.history) WriteState(*message.add_history(), state);
}

void WriteActions(google::protobuf::RepeatedPtrField<v1::Action>& messages, const char* field, const Actions& actions) {
  if (actions.rows() * actions.width != actions.values.size()) {
    throw PolicyError(StatusCode::kInvalidArgument, "INVALID_INPUT",
                      Text(field, ": got ", actions.values.size(), " values, need rows of ", actions.width));
  }
  const bool is_droid = IsDroid(actions.space) && actions.width == kDroidWidth;
  for (std::size_t index = 0; index < actions.rows(); ++index) {
    const double* row = actions[index];
    v1::Action& action = *messages.Add();
    if (!is_droid) {
      action.mutable_values()->Add(row, row + actions.width);
    } else if (actions.space == ActionSpace::kJointPosition) {
      action.mutable_joint_positions_rad()->Add(row, row + 7);
    } else {
      WritePose(*action.mutable_end_effector_pose(), row);
    }
    if (is_droid) action.set_gripper_closed_fraction(row[7]);
  }
}

void WriteGuidance(v1::ChunkGuidance& message, const InferOptions& options) {
  WriteActions(*message.mutable_previous_actions(), "previous_actions", options.previous_actions);
  if (options.inference_delay) message.set_inference_delay(*options.inference_delay);
  if (options.execution_horizon) message.set_execution_horizon(*options.execution_horizon);
  if (const auto schedule = options.prefix_attention_schedule) {
    message.set_prefix_attention_schedule(static_cast<v1::PrefixAttentionSchedule>(*schedule));
  }
  if (options.max_guidance_weight) message.set_max_guidance_weight(*options.max_guidance_weight);
}

void WriteNoise(v1::Noise& message, const Noise& noise) {
  message.set_row_count(noise.rows);
  message.set_width(noise.width);
  message.mutable_values()->Add(noise.values.begin(), noise.values.end());
}

[[noreturn]] void RefuseReply(const std::string& problem) {
  throw PolicyError(StatusCode::kUnknown, "INVALID_REPLY", problem);
}

template <typename Message>
Message Parsed(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) RefuseReply("the reply is not a message of evenstep.v1");
  return message;
}

template <typename Field>
std::vector<typename Field::value_type> Listed(const Field& field) {
  return {field.begin(), field.end()};
}

std::optional<ActionSpace> ReadSpace(int number) {
  if (number < v1::ACTION_SPACE_JOINT_POSITION || number > v1::ACTION_SPACE_UNKNOWN) return std::nullopt;
  return static_cast<ActionSpace>(number);
}

std::vector<Column> ReadColumns(const google::protobuf::RepeatedPtrField<v1::Column>& messages) {
  std::vector<Column> columns;
  for (const v1::Column& each : messages) {
    columns.push_back({each.name(), each.start(), each.width(), each.unit(), Listed(each.lowest()),
                       Listed(each.highest()), Listed(each.max_velocity()), Listed(each.max_acceleration()),
                       Listed(each.max_jerk()), Listed(each.max_jump())});
  }
  return columns;
}

std::vector<double> ReadRow(const v1::Action& action, ActionSpace space) {
  if (!IsDroid(space)) return Listed(action.values());
  std::vector<double> row;
  const v1::Pose& pose = action.end_effector_pose();
  if (space == ActionSpace::kJointPosition) {
    row = Listed(action.joint_positions_rad());
  } else if (pose.has_position() && pose.has_orientation()) {
    const v1::Position& at = pose.position();
    const v1::Quaternion& turn = pose.orientation();
    row = {at.x_m(), at.y_m(), at.z_m(), turn.x(), turn.y(), turn.z(), turn.w()};
  }
  row.push_back(action.gripper_closed_fraction());
  return row;
}

Actions ReadActions(const v1::InferResponse& message, const google::protobuf::RepeatedPtrField<v1::Action>& rows) {
  const std::optional<ActionSpace> space = ReadSpace(message.action_space());
  if (!space) {
    RefuseReply(Text("the server's action space ", static_cast<int>(message.action_space()),
                     " is unknown to this client; upgrade it"));
  }
  Actions actions;
  actions.space = *space;
  bool sound = !rows.empty() && message.rate_hz() > 0 && std::isfinite(message.rate_hz());
  for (const v1::Action& action : rows) {
    const std::vector<double> row = ReadRow(action, *space);
    if (!actions.width) actions.width = row.size();
    sound = sound && !row.empty() && row.size() == actions.width;
    for (double value : row) sound = sound && std::isfinite(value);
    actions.values.insert(actions.values.end(), row.begin(), row.end());
  }
  if (!sound) RefuseReply("reply " + message.request_id() + " is not a finite chunk of equal rows with a rate");
  return actions;
}

std::vector<std::string> ReadViolations(const google::protobuf::RepeatedPtrField<v1::LimitViolation>& messages) {
  std::vector<std::string> violations;
  for (const v1::LimitViolation& each : messages) violations.push_back(each.ShortDebugString());
  return violations;
}

}  // namespace

std::string WriteRequest(const Observation& observation, const InferOptions& options) {
  v1::InferRequest message;
  WriteObservation(*message.mutable_observation(), observation);
  message.set_robot_id(observation.robot_id);
  message.set_episode_id(observation.episode_id);
  if (const double seconds = observation.capture_time_s.value_or(0); 0 < seconds && seconds < kYear2106) {
    WriteTime(*message.mutable_capture_time(), seconds);
  }
  if (options.seed) message.set_seed(*options.seed);
  if (options.timeout_s) WriteTime(*message.mutable_time_budget(), *options.timeout_s);
  if (options.num_steps) message.mutable_sampling()->set_num_steps(*options.num_steps);
  if (options.guidance) message.mutable_sampling()->set_guidance(*options.guidance);
  if (options.shift) message.mutable_sampling()->set_shift(*options.shift);
  if (options.on_limit) message.set_on_limit(static_cast<v1::OnLimit>(*options.on_limit));
  message.set_policy(options.policy.value_or(""));
  message.set_pinned_policy_id(options.pinned_policy_id.value_or(""));
  WriteActions(*message.mutable_committed_actions(), "committed_actions", options.committed_actions);
  if (!options.previous_actions.values.empty()) WriteGuidance(*message.mutable_chunk_guidance(), options);
  if (options.noise) WriteNoise(*message.mutable_noise(), *options.noise);
  if (options.num_samples) message.set_num_samples(*options.num_samples);
  return message.SerializeAsString();
}

std::string WriteInfoRequest(const std::string& policy) {
  v1::GetPolicyInfoRequest message;
  message.set_policy(policy);
  return message.SerializeAsString();
}

Chunk ReadChunk(const std::string& bytes) {
  const auto message = Parsed<v1::InferResponse>(bytes);
  Chunk chunk;
  chunk.actions = ReadActions(message, message.actions());
  chunk.rate_hz = message.rate_hz();
  chunk.columns = ReadColumns(message.columns());
  chunk.seed = message.seed();
  chunk.policy = message.policy();
  chunk.policy_id = message.policy_id();
  chunk.policy_fingerprint = message.policy_fingerprint();
  chunk.request_id = message.request_id();
  chunk.limit_violations = ReadViolations(message.limit_violations());
  for (const v1::Sample& each : message.samples()) {
    chunk.samples.push_back(
        {ReadActions(message, each.actions()), ReadViolations(each.limit_violations()), each.clamped()});
  }
  chunk.spread.assign(message.spread().begin(), message.spread().end());
  chunk.clamped = message.clamped();
  chunk.warnings = Listed(message.warnings());
  chunk.server_time_s = message.timings().total().seconds() + message.timings().total().nanos() / 1e9;
  return chunk;
}

PolicyInfo ReadInfo(const std::string& bytes) {
  const auto message = Parsed<v1::GetPolicyInfoResponse>(bytes);
  PolicyInfo info;
  info.policy = message.policy();
  info.policy_id = message.policy_id();
  info.policy_fingerprint = message.policy_fingerprint();
  info.family = message.family();
  info.checkpoint = message.checkpoint();
  info.backend = message.backend();
  info.precision = message.precision();
  info.device = message.device();
  info.server_version = message.server_version();
  info.failed_parity_graphs = Listed(message.failed_parity_graphs());
  info.action_space = ReadSpace(message.settings().action_space());
  info.rate_hz = message.settings().rate_hz();
  info.chunk_size = message.settings().action_chunk_size();
  info.noise_shape = Listed(message.noise_shape());
  const v1::Robot& robot = message.robot();
  info.robot = {robot.name(), {}, ReadColumns(robot.columns()), robot.width(), robot.state_rows(), robot.state_width()};
  for (const v1::Camera& each : robot.cameras()) {
    const int height = static_cast<int>(each.tile_height_px()), width = static_cast<int>(each.tile_width_px());
    info.robot.cameras.push_back({each.name(), height, width, each.optional()});
  }
  return info;
}

}  // namespace evenstep::internal
