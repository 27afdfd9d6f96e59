#include "row_limits.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>

#include "droid.h"
#include "text.h"

namespace evenstep::internal {
namespace {

constexpr double kNoLimit = std::numeric_limits<double>::infinity();
constexpr double kNotMeasured = std::numeric_limits<double>::quiet_NaN();

void CheckLimit(const char* name, const std::vector<double>& values, std::size_t width, bool is_size) {
  if (!values.empty() && values.size() != width) {
    throw std::invalid_argument(Text("limits: got ", values.size(), " numbers for ", name, ", need ", width));
  }
  for (double value : values) {
    if (std::isnan(value) || (is_size && value <= 0)) {
      throw std::invalid_argument(
          Text("limits: got ", value, " for ", name, ", need numbers", is_size ? " above 0" : ""));
    }
  }
}

void CheckColumn(const Column& column) {
  CheckLimit("lowest", column.lowest, column.width, false);
  CheckLimit("highest", column.highest, column.width, false);
  CheckLimit("max_velocity", column.max_velocity, column.width, true);
  CheckLimit("max_jump", column.max_jump, column.width, true);
}

bool IsNamed(const Column& column, const char* word) {
  std::string name = column.name;
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char each) { return std::tolower(each); });
  return name.find(word) != std::string::npos;
}

// One or two fingers. A wider column, such as "gripper_pose", is where the hand is.
bool IsGripper(const Column& column) { return IsNamed(column, "gripper") && column.width <= 2; }

}  // namespace

std::vector<Column> CheckedColumns(std::vector<Column> columns) {
  for (Column& each : columns) {
    if (!each.width) {
      each.width = std::max({each.lowest.size(), each.highest.size(), each.max_velocity.size(), each.max_jump.size()});
    }
    CheckColumn(each);
  }
  return columns;
}

std::vector<Limit> RowLimits(const std::vector<Column>& columns, std::size_t width, double rate_hz) {
  std::vector<Limit> row(width, {-kNoLimit, kNoLimit, kNoLimit, kNoLimit, false, false});
  for (const Column& column : columns) {
    CheckColumn(column);
    if (column.start > width || column.width > width - column.start) {
      throw std::invalid_argument(
          Text("limits: got them for ", column.start + column.width, " values, but the actions have ", width));
    }
    for (std::size_t at = 0; at < column.width; ++at) {
      Limit& limit = row[column.start + at];
      limit.grips = limit.grips || IsGripper(column);
      limit.turns = limit.turns || (IsNamed(column, "quat") && column.width == 4);
      if (!column.lowest.empty()) limit.lowest = std::max(limit.lowest, column.lowest[at]);
      if (!column.highest.empty()) limit.highest = std::min(limit.highest, column.highest[at]);
      if (!column.max_velocity.empty()) limit.step = std::min(limit.step, column.max_velocity[at] / rate_hz);
      if (!column.max_jump.empty()) limit.jump = std::min(limit.jump, column.max_jump[at]);
    }
  }
  for (Limit& limit : row) {
    if (std::isinf(limit.jump)) limit.jump = limit.step;
    limit.grips = limit.grips && std::isinf(limit.jump);
  }
  return row;
}

std::string LayoutOf(const std::vector<Column>& columns) {
  std::string layout;
  for (const Column& each : columns) {
    layout += Text(layout.empty() ? "" : ", ", each.name, " (", each.width, ", ",
                   each.unit.empty() ? "no unit" : each.unit, ")");
  }
  return layout;
}

bool PoseFits(std::size_t size, ActionSpace space, std::size_t width) noexcept {
  return size == 0 || size == width || size == width - RowLayoutOf(space).unfaded;
}

void MeasuredPose(const double* pose, std::size_t size, ActionSpace space, const std::vector<Limit>& limits,
                  double* row) noexcept {
  // Fingers that hold something are short of their target, and fading from there would loosen the grip.
  const std::size_t width = limits.size(), measured = std::min(size, width - RowLayoutOf(space).unfaded);
  for (std::size_t at = 0; at < width; ++at) {
    row[at] = at < measured && !limits[at].grips && std::isfinite(pose[at]) ? pose[at] : kNotMeasured;
  }
  if (const auto start = RowLayoutOf(space).quaternion) {
    double* turn = row + *start;
    const double length = std::hypot(std::hypot(turn[0], turn[1]), std::hypot(turn[2], turn[3]));
    if (!(length > 0)) std::fill_n(turn, 4, kNotMeasured);  // a part of a quaternion says nothing
  }
}

}  // namespace evenstep::internal
