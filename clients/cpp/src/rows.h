// A view of rows that something else owns.
#pragma once

#include <cstddef>

namespace evenstep::internal {

struct Rows {
  const double* data = nullptr;
  std::size_t count = 0, width = 0;
  std::size_t stride = width;  // 0 repeats one row

  const double* operator[](std::size_t index) const noexcept { return data + index * stride; }
  Rows From(std::size_t first) const noexcept { return {(*this)[first], count - first, width, stride}; }
};

}  // namespace evenstep::internal
