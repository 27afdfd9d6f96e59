// Fills in a `Failure` without allocating.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <initializer_list>
#include <string_view>

#include "evenstep/runner.h"

namespace evenstep::internal {

inline constexpr char kInvalidReply[] = "INVALID_REPLY";

[[gnu::format(printf, 3, 4)]] inline Failure Failed(StatusCode code, const char* reason, const char* format, ...) {
  Failure failure;
  failure.code = code;
  std::snprintf(failure.reason, sizeof failure.reason, "%s", reason);
  std::va_list values;
  va_start(values, format);
  std::vsnprintf(failure.message, sizeof failure.message, format, values);
  va_end(values);
  return failure;
}

// Whether asking again may cure it.
inline bool MayPass(const Failure& failure) noexcept {
  for (StatusCode code : {StatusCode::kUnavailable, StatusCode::kDeadlineExceeded, StatusCode::kAborted,
                          StatusCode::kCancelled, StatusCode::kInternal}) {
    if (failure.code == code) return true;
  }
  const std::string_view reason = failure.reason;  // other noise, another server or the next picture may do
  return reason == "QUEUE_FULL" || reason == "LIMIT_EXCEEDED" || reason == "POLICY_MISMATCH" ||
         reason == "UNKNOWN_POLICY" || reason == "CAMERAS_BLANK";
}

}  // namespace evenstep::internal
