// A robot's limits and its measured pose, laid out as a row of actions.
#pragma once

#include <vector>

#include "evenstep/policy.h"

namespace evenstep::internal {

// Of one value of a row. Infinite where there is no such limit.
struct Limit {
  double lowest, highest;
  double step;  // from one row to the next
  double jump;  // from the measured pose to a first row
  bool grips;   // a gripper's value that no limit ties to its measured position
  bool turns;   // a part of a quaternion
};

// A caller's own limits, with a width for each column that states none. Throws std::invalid_argument.
std::vector<Column> CheckedColumns(std::vector<Column> columns);

// Where columns overlap, the tighter limit holds. Throws std::invalid_argument if they do not fit the row.
std::vector<Limit> RowLimits(const std::vector<Column>& columns, std::size_t width, double rate_hz);

// What the values of a row mean, in words: each column's name, width and unit.
std::string LayoutOf(const std::vector<Column>& columns);

// Whether a pose of `size` values can be read as a row of targets.
bool PoseFits(std::size_t size, ActionSpace space, std::size_t width) noexcept;

// Writes a pose that fits as a row of targets, with NaN for what it does not say.
void MeasuredPose(const double* pose, std::size_t size, ActionSpace space, const std::vector<Limit>& limits,
                  double* row) noexcept;

}  // namespace evenstep::internal
