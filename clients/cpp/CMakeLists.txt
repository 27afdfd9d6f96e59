cmake_minimum_required(VERSION 3.16)
project(evenstep VERSION 0.2.0 LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(EVENSTEP_PROTO_DIR "${CMAKE_CURRENT_SOURCE_DIR}/../../proto" CACHE PATH "The folder that holds evenstep/v1/")
option(EVENSTEP_BUILD_CONTROLLER "Build the example controller" ON)

find_package(Threads REQUIRED)
# pkg-config, because not every distribution's gRPC comes with working CMake files.
find_package(PkgConfig REQUIRED)
pkg_check_modules(EVENSTEP_GRPC REQUIRED IMPORTED_TARGET grpc++ protobuf)
find_program(PROTOC protoc)
if(NOT PROTOC)
  message(FATAL_ERROR "Need protoc; on Debian, install protobuf-compiler")
endif()

set(proto "${EVENSTEP_PROTO_DIR}/evenstep/v1/policy.proto")
set(messages "${CMAKE_CURRENT_BINARY_DIR}/evenstep/v1/policy.pb")
add_custom_command(
  OUTPUT "${messages}.cc" "${messages}.h"
  COMMAND "${PROTOC}" "--proto_path=${EVENSTEP_PROTO_DIR}" "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}" "${proto}"
  DEPENDS "${proto}"
  VERBATIM)

# Static, so that there is no binary interface to keep; position-independent, for controllers that are plug-ins.
add_library(
  evenstep STATIC
  src/addresses.cc src/channel.cc src/client.cc src/image.cc src/messages.cc src/names.cc "${messages}.cc"
  src/blend.cc src/caller.cc src/row_limits.cc src/runner.cc)
add_library(evenstep::evenstep ALIAS evenstep)
set_target_properties(evenstep PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(evenstep PUBLIC cxx_std_17)
# -ffast-math in a robot's own flags would remove the checks for NaN.
target_compile_options(evenstep PRIVATE -Wall -Wextra -fno-fast-math)
target_include_directories(evenstep PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                           "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_include_directories(evenstep SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(evenstep PRIVATE PkgConfig::EVENSTEP_GRPC PUBLIC Threads::Threads)

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/evenstep")
write_basic_package_version_file(evenstepConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS evenstep EXPORT evenstepTargets)
install(EXPORT evenstepTargets NAMESPACE evenstep:: DESTINATION "${package}")
install(DIRECTORY include/evenstep TYPE INCLUDE)
install(FILES cmake/evenstepConfig.cmake "${CMAKE_CURRENT_BINARY_DIR}/evenstepConfigVersion.cmake"
        DESTINATION "${package}")

if(EVENSTEP_BUILD_CONTROLLER)
  add_executable(controller controller.cc)
  target_compile_options(controller PRIVATE -Wall -Wextra)
  target_link_libraries(controller PRIVATE evenstep::evenstep)
endif()
