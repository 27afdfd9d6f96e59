// Converts to and from the bytes on the wire. Only messages.cc sees protobuf.
#pragma once

#include <string>

#include "evenstep/client.h"

namespace evenstep::internal {

std::string WriteRequest(const Observation& observation, const InferOptions& options);
std::string WriteInfoRequest(const std::string& policy);

// These throw `PolicyError` for bytes that are no sound reply.
Chunk ReadChunk(const std::string& bytes);
PolicyInfo ReadInfo(const std::string& bytes);

}  // namespace evenstep::internal
