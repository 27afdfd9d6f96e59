# A user's project: it knows the library only as it is installed.
cmake_minimum_required(VERSION 3.16)
project(evenstep_tests CXX)

# The first release's version, which programs written for it still ask for.
find_package(evenstep 0.1 REQUIRED)

add_library(common OBJECT forbidden.cc)
target_compile_options(common PUBLIC -Wall -Wextra -Werror)
target_link_libraries(common PUBLIC evenstep::evenstep ${CMAKE_DL_LIBS})

foreach(program ask drive play)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE common)
endforeach()
