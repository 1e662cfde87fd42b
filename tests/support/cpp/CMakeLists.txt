cmake_minimum_required(VERSION 3.21)
project(driver LANGUAGES CXX)

add_subdirectory(../../../clients/cpp rollmq)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE rollmq::rollmq)
target_compile_options(driver PRIVATE -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all)
target_link_options(driver PRIVATE -fsanitize=address,undefined)
