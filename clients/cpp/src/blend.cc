#include "blend.h"

#include <algorithm>
#include <cmath>

#include "droid.h"
#include "quaternion.h"

namespace evenstep::internal {
namespace {

constexpr std::size_t kRejoinTicks = 15;  // to reach a robot that is not where its chunk begins, with no top speed
constexpr double kInside = 1 - 1e-4;      // of a limit, so that rounding to float32 cannot cross it
constexpr double kStallSlack = 1.5;       // of how far a value was short of its target when a hold began

double Clip(double value, double lowest, double highest) { return std::min(std::max(value, lowest), highest); }

void Put(const Quaternion& turn, double* place) { std::copy(turn.begin(), turn.end(), place); }

// The part of a row that is faded. `out` may be `to`.
void Between(const double* from, const double* to, double weight, std::size_t width, ActionSpace space, double* out) {
  const auto [start, unfaded] = RowLayoutOf(space);
  const Quaternion turn = start ? Slerp(from + *start, to + *start, weight) : Quaternion{};
  for (std::size_t at = 0; at < width - unfaded; ++at) out[at] = from[at] + weight * (to[at] - from[at]);
  if (start) Put(turn, out + *start);
}

// Rows to follow `last` that move as `rows` do from `first`, which is for the same tick as `last`.
Rows CarryOn(const double* last, const double* first, Rows rows, ActionSpace space, double* out) {
  for (std::size_t at = 0; at < rows.width; ++at) {
    // Kept within what the plans reach, so that the offset cannot push a joint past a limit that both respect.
    double lowest = std::min(first[at], last[at]), highest = std::max(first[at], last[at]);
    for (std::size_t index = 0; index < rows.count; ++index) {
      lowest = std::min(lowest, rows[index][at]);
      highest = std::max(highest, rows[index][at]);
    }
    for (std::size_t index = 0; index < rows.count; ++index) {
      out[index * rows.width + at] = Clip(rows[index][at] + (last[at] - first[at]), lowest, highest);
    }
  }
  if (const auto start = RowLayoutOf(space).quaternion) {
    const Quaternion back = Inverse(Unit(first + *start));
    for (std::size_t index = 0; index < rows.count; ++index) {
      const Quaternion turn = Product(Unit(rows[index] + *start).data(), back.data());
      Put(Product(turn.data(), last + *start), out + index * rows.width + *start);
    }
  }
  return {out, rows.count, rows.width};
}

Rows Sent(const Seam& seam) { return seam.chunk.From(seam.skip); }

const double* RowBefore(const Seam& seam) { return seam.chunk[seam.skip ? seam.skip - 1 : 0]; }

Rows Still(const Seam& seam, const double* row) { return {row, seam.fade_ticks, seam.chunk.width, 0}; }

double* SpareRow(const Seam& seam) { return seam.scratch + seam.chunk.count * seam.chunk.width; }

void CopySent(const Seam& seam) { std::copy_n(Sent(seam).data, Sent(seam).count * seam.chunk.width, seam.out); }

// Fades the first `ticks` rows of `seam.out` in from `old`. Both start at the same tick. An `old` that is too short
// must not lie in the scratch.
void FadeIn(const Seam& seam, Rows old, std::size_t ticks) {
  const Rows rows{seam.out, Sent(seam).count, seam.chunk.width};
  const std::size_t count = std::min(ticks, rows.count);
  Rows more;
  if (old.count < count) {  // padding `old` with its last row would brake a robot whose two plans agree
    more = CarryOn(old[old.count - 1], rows[old.count - 1], rows.From(old.count), seam.space, seam.scratch);
  }
  for (std::size_t index = 0; index < count; ++index) {
    const double* from = index < old.count ? old[index] : more[index - old.count];
    Between(from, rows[index], (index + 1.0) / (ticks + 1.0), rows.width, seam.space, seam.out + index * rows.width);
  }
}

// Values with no top speed set out from `start` rather than `expected`, and lose that offset slowly.
void Rejoin(const Seam& seam, const double* start, const double* expected) {
  const Rows sent = Sent(seam);
  FadeIn(seam, CarryOn(start, expected, sent, seam.space, seam.scratch), kRejoinTicks);
  for (std::size_t at = 0; at < sent.width; ++at) {
    if (std::isinf(seam.limits[at].step)) continue;
    for (std::size_t index = 0; index < sent.count; ++index) seam.out[index * sent.width + at] = sent[index][at];
  }
}

// Follows one value of the rows from `previous` as closely as range and speed allow. Once it has caught up, they pass.
void Bound(const Seam& seam, std::size_t at, double previous, double reach) {
  const Rows sent = Sent(seam);
  const Limit& limit = seam.limits[at];
  const bool turns = limit.turns && !RowLayoutOf(seam.space).quaternion;  // q would fade to -q through zero
  for (std::size_t index = 0; index < sent.count; ++index, reach = limit.step) {
    double& value = seam.out[index * sent.width + at];
    value = Clip(turns ? sent[index][at] : value, limit.lowest, limit.highest);
    if (std::abs(value - previous) > reach) value = previous + std::copysign(reach * kInside, value - previous);
    previous = value;
  }
}

}  // namespace

void Seam::FromPlan(const double* last, Rows old) const noexcept {
  CopySent(*this);
  if (!old.count) old = skip ? CarryOn(last, RowBefore(*this), Sent(*this), space, scratch) : Still(*this, last);
  FadeIn(*this, old, fade_ticks);
  for (std::size_t at = 0; at < chunk.width; ++at) Bound(*this, at, last[at], limits[at].step);
}

void Seam::FromStart(double* seen, double* pose) const noexcept {
  CopySent(*this);
  for (std::size_t at = 0; at < chunk.width; ++at) {
    const double first = Clip(chunk[0][at], limits[at].lowest, limits[at].highest);
    if (std::isnan(seen[at])) seen[at] = first;
    if (std::isnan(pose[at])) pose[at] = first;
  }
  if (!std::equal(seen, seen + chunk.width, pose)) Rejoin(*this, pose, seen);
  bool may_lead = true;
  for (std::size_t at = 0; at < chunk.width; ++at) may_lead &= std::abs(out[at] - pose[at]) <= limits[at].jump;
  for (std::size_t at = 0; at < chunk.width; ++at) {
    Bound(*this, at, pose[at], may_lead ? limits[at].jump : std::min(limits[at].jump, limits[at].step));
  }
}

void Seam::FromRest(const double* last, double* pose, const double* held) const noexcept {
  CopySent(*this);
  if (std::all_of(pose, pose + chunk.width, [](double value) { return std::isnan(value); })) {
    FadeIn(*this, Still(*this, last), fade_ticks);
    for (std::size_t at = 0; at < chunk.width; ++at) Bound(*this, at, last[at], limits[at].step);
    return;
  }
  double* start = SpareRow(*this);
  for (std::size_t at = 0; at < chunk.width; ++at) {
    if (held && !RowLayoutOf(space).quaternion) {  // a part of a quaternion says nothing
      // What was short of its target all along, as fingers on an object are, was not moved there.
      const double gap = pose[at] - last[at], first_gap = held[at] - last[at];
      if (gap * first_gap > 0 && std::abs(gap) <= kStallSlack * std::abs(first_gap)) pose[at] = last[at];
    }
    if (std::isnan(pose[at])) pose[at] = last[at];
    const double jump = limits[at].jump;  // the whole of it, since `last` may itself have been clipped to just inside
    const bool trails = std::isfinite(jump) && std::abs(last[at] - pose[at]) <= jump;  // which is not being moved
    start[at] = trails ? last[at] : pose[at];
  }
  Rejoin(*this, start, RowBefore(*this));
  FadeIn(*this, Still(*this, start), fade_ticks);
  for (std::size_t at = 0; at < chunk.width; ++at) {
    const double jump = limits[at].jump * kInside;
    out[at] = Clip(out[at], pose[at] - jump, pose[at] + jump);
    Bound(*this, at, start[at], limits[at].step);
  }
}

void Brake(const double* last, Rows plan, std::size_t ticks, ActionSpace space, double* out) noexcept {
  for (std::size_t count = 1; count <= ticks; ++count, out += plan.width) {
    const double travel = std::min<double>(count - count * (count + 1.0) / (2 * (ticks + 1.0)), plan.count);  // rows
    const std::size_t next = std::min(static_cast<std::size_t>(travel), plan.count - 1);
    std::copy_n(last, plan.width, out);
    Between(next ? plan[next - 1] : last, plan[next], travel - next, plan.width, space, out);
  }
}

void CutMotions(Rows rows, const Limit* limits, double* out) noexcept {
  for (std::size_t index = 0; index < rows.count; ++index) {
    for (std::size_t at = 0; at < rows.width; ++at) {
      const double value = rows[index][at], lowest = limits[at].lowest, highest = limits[at].highest;
      *out++ = lowest <= 0 && 0 <= highest ? Clip(value, lowest, highest) : value;
    }
  }
}

}  // namespace evenstep::internal
