cmake_minimum_required(VERSION 3.21)
project(rollmq LANGUAGES CXX)

find_package(nlohmann_json 3.9 REQUIRED)

add_library(rollmq INTERFACE)
add_library(rollmq::rollmq ALIAS rollmq)
target_include_directories(rollmq INTERFACE include)
target_compile_features(rollmq INTERFACE cxx_std_17)
target_link_libraries(rollmq INTERFACE nlohmann_json::nlohmann_json)

if(PROJECT_IS_TOP_LEVEL)
  add_executable(cartpole examples/cartpole.cpp)
  target_link_libraries(cartpole PRIVATE rollmq::rollmq)
endif()
