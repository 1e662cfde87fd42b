// What the client throws. Users include client.hpp.
#pragma once

#include <chrono>
#include <stdexcept>

namespace rollmq {

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};
// The call changed nothing, and the client goes on working.
struct UsageError : Error {
  using Error::Error;
};
// The same call can be made again, and makes no second row.
struct Timeout : Error {
  using Error::Error;
};

namespace detail {

using Clock = std::chrono::steady_clock;

// Connecting again may help.
struct ConnectionLost : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace detail
}  // namespace rollmq
