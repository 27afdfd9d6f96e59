// Joins a new chunk of targets to where the robot is going, or to where it stands. It has no state and no clock, and
// allocates nothing. The rules are those of the Python client's _blend.py.
#pragma once

#include "row_limits.h"
#include "rows.h"

namespace evenstep::internal {

// Each `From` method writes to `out` the rows to hand out for the chunk from `skip` on, of which there must be one.
// Poses have NaN for what was not measured, and are used up.
struct Seam {
  Rows chunk;
  std::size_t skip;  // rows handed out since its observation
  ActionSpace space;
  const Limit* limits;  // one for each value of a row
  std::size_t fade_ticks;
  double* out;      // room for the chunk
  double* scratch;  // room for the chunk and one more row

  // For a robot that got the row `last` a tick ago, and would have gone on with `old`.
  void FromPlan(const double* last, Rows old) const noexcept;

  // An episode's first chunk, for a robot that may have moved since it was `seen`. The first row may lead the pose by a
  // jump. One that asks for more gets no lead, and is approached at top speed.
  void FromStart(double* seen, double* pose) const noexcept;

  // For a robot that has had no new row since `last`, and may have been moved from where it was first `held`, which
  // may be null.
  void FromRest(const double* last, double* pose, const double* held) const noexcept;
};

// Writes `ticks` rows to follow `last` along `plan`, each a smaller part of a step. What is not faded stays.
void Brake(const double* last, Rows plan, std::size_t ticks, ActionSpace space, double* out) noexcept;

// Shortens motions to their range, unless that is without 0: clipping would then invent a motion.
void CutMotions(Rows rows, const Limit* limits, double* out) noexcept;

}  // namespace evenstep::internal
