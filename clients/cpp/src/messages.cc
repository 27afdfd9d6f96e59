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

void WriteCommitted(v1::InferRequest& message, const Actions& actions) {
  if (actions.rows() * actions.width != actions.values.size()) {
    throw PolicyError(StatusCode::kInvalidArgument, "INVALID_INPUT",
                      Text("committed_actions: got ", actions.values.size(), " values, need rows of ", actions.width));
  }
  const bool is_droid = IsDroid(actions.space) && actions.width == kDroidWidth;
  for (std::size_t index = 0; index < actions.rows(); ++index) {
    const double* row = actions[index];
    v1::Action& action = *message.add_committed_actions();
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

Actions ReadActions(const v1::InferResponse& message) {
  const std::optional<ActionSpace> space = ReadSpace(message.action_space());
  if (!space) {
    RefuseReply(Text("the server's action space ", static_cast<int>(message.action_space()),
                     " is unknown to this client; upgrade it"));
  }
  Actions actions;
  actions.space = *space;
  bool sound = message.actions_size() > 0 && message.rate_hz() > 0 && std::isfinite(message.rate_hz());
  for (const v1::Action& action : message.actions()) {
    const std::vector<double> row = ReadRow(action, *space);
    if (!actions.width) actions.width = row.size();
    sound = sound && !row.empty() && row.size() == actions.width;
    for (double value : row) sound = sound && std::isfinite(value);
    actions.values.insert(actions.values.end(), row.begin(), row.end());
  }
  if (!sound) RefuseReply("reply " + message.request_id() + " is not a finite chunk of equal rows with a rate");
  return actions;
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
  message.set_pinned_policy_id(options.pinned_policy_id.value_or(""));
  WriteCommitted(message, options.committed_actions);
  return message.SerializeAsString();
}

Chunk ReadChunk(const std::string& bytes) {
  const auto message = Parsed<v1::InferResponse>(bytes);
  Chunk chunk;
  chunk.actions = ReadActions(message);
  chunk.rate_hz = message.rate_hz();
  chunk.columns = ReadColumns(message.columns());
  chunk.seed = message.seed();
  chunk.policy_id = message.policy_id();
  chunk.policy_fingerprint = message.policy_fingerprint();
  chunk.request_id = message.request_id();
  for (const v1::LimitViolation& each : message.limit_violations()) {
    chunk.limit_violations.push_back(each.ShortDebugString());
  }
  chunk.clamped = message.clamped();
  chunk.warnings = Listed(message.warnings());
  chunk.server_time_s = message.timings().total().seconds() + message.timings().total().nanos() / 1e9;
  return chunk;
}

PolicyInfo ReadInfo(const std::string& bytes) {
  const auto message = Parsed<v1::GetPolicyInfoResponse>(bytes);
  PolicyInfo info;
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
  const v1::Robot& robot = message.robot();
  info.robot = {robot.name(), {}, ReadColumns(robot.columns()), robot.width(), robot.state_rows()};
  for (const v1::Camera& each : robot.cameras()) {
    info.robot.cameras.push_back(
        {each.name(), static_cast<int>(each.tile_height_px()), static_cast<int>(each.tile_width_px())});
  }
  return info;
}

}  // namespace evenstep::internal
