// What the wire's two action spaces for DROID say about a row. The Python client's protocol/droid.py has the same.
#pragma once

#include <cstddef>
#include <optional>

#include "evenstep/policy.h"

namespace evenstep::internal {

constexpr std::size_t kDroidWidth = 8;

constexpr bool IsDroid(ActionSpace space) noexcept { return space <= ActionSpace::kEndEffectorPose; }

// Known even where a server states no columns. Most action spaces say nothing.
struct RowLayout {
  std::optional<std::size_t> quaternion;  // where the column starts that is a rotation, as x, y, z, w
  std::size_t unfaded;  // the values at the end that are a gripper: half closed is what neither of two plans wanted
};

constexpr RowLayout RowLayoutOf(ActionSpace space) noexcept {
  if (space == ActionSpace::kEndEffectorPose) return {3, 1};
  return {std::nullopt, IsDroid(space) ? 1u : 0u};
}

}  // namespace evenstep::internal
