cmake_minimum_required(VERSION 3.16)
project(evenstep_controller CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(EVENSTEP_PROTO_DIR "${CMAKE_CURRENT_SOURCE_DIR}/../../proto" CACHE PATH "The folder that holds evenstep/v1/")

# pkg-config, because not every distribution's gRPC comes with working CMake files.
find_package(PkgConfig REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++ protobuf)
find_program(PROTOC protoc)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
if(NOT PROTOC OR NOT GRPC_CPP_PLUGIN)
  message(FATAL_ERROR "Need protoc and grpc_cpp_plugin; on Debian, install protobuf-compiler-grpc")
endif()

set(proto "${EVENSTEP_PROTO_DIR}/evenstep/v1/policy.proto")
set(stubs "${CMAKE_CURRENT_BINARY_DIR}/evenstep/v1/policy")
add_custom_command(
  OUTPUT "${stubs}.pb.cc" "${stubs}.pb.h" "${stubs}.grpc.pb.cc" "${stubs}.grpc.pb.h"
  COMMAND "${PROTOC}" "--proto_path=${EVENSTEP_PROTO_DIR}" "--plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}"
          "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}" "--grpc_out=${CMAKE_CURRENT_BINARY_DIR}" "${proto}"
  DEPENDS "${proto}"
  VERBATIM)

add_library(evenstep_stubs STATIC "${stubs}.pb.cc" "${stubs}.grpc.pb.cc")
target_include_directories(evenstep_stubs SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(evenstep_stubs PUBLIC PkgConfig::GRPC)

add_executable(controller controller.cc)
target_compile_options(controller PRIVATE -Wall -Wextra)
target_link_libraries(controller PRIVATE evenstep_stubs)
