// A connection that carries rollmq's messages: a length of 8 digits, then JSON. Users include client.hpp.
#pragma once

#include <cctype>
#include <nlohmann/json.hpp>
#include <optional>

#include "rollmq/tls.hpp"

namespace rollmq {

using Json = nlohmann::json;

namespace detail {

class Connection {
 public:
  explicit Connection(const std::string& address) : address_(address), uses_tls_(address.rfind("tls://", 0) == 0) {
    auto place = uses_tls_ ? without_fingerprint(address.substr(6)) : address;
    auto colon = place.rfind(':');
    port_ = colon == std::string::npos ? "" : place.substr(colon + 1);
    if (colon == 0 || port_.size() > 5 || !is_number(port_) || std::stoi(port_) > 65535 ||
        place.find('/') != std::string::npos)
      throw UsageError("The address is HOST:PORT, such as 127.0.0.1:7878, not '" + address + "'.");
    host_ = place.front() == '[' ? place.substr(1, colon - 2) : place.substr(0, colon);
    if (uses_tls_ && !kHasTls)
      throw UsageError("This client was built without TLS. Define ROLLMQ_OPENSSL, and link OpenSSL.");
  }

  const std::string& address() const { return address_; }
  bool is_open() const { return socket_.is_open(); }

  void close() {
    tls_.reset();
    socket_.close();
  }

  // After an exception from this or from `request`, the caller closes the connection.
  void open(Clock::time_point deadline) {
    socket_.open(host_, port_, deadline);
    if (uses_tls_) tls_.emplace(socket_, host_, fingerprint_, deadline);
  }

  Json request(const std::string& body, Clock::time_point deadline) {
    auto length = std::to_string(body.size()), message = std::string(8 - length.size(), '0') + length + body;
    tls_ ? tls_->write(message, deadline) : socket_.write(message, deadline);
    std::string data;
    auto read_up_to = [&](size_t count) {
      while (data.size() < count) data += tls_ ? tls_->read(deadline) : socket_.read(deadline);
    };
    read_up_to(8);
    Json reply;
    if (auto header = data.substr(0, 8); is_number(header)) {
      read_up_to(8 + std::stoul(header));
      reply = Json::parse(data.begin() + 8, data.end(), nullptr, false);
    }
    if (!reply.contains("type"))
      throw Error("What answers at " + address_ + " is not a rollmq gateway" +
                  (data.rfind("HTTP/", 0) == 0 ? ": it speaks HTTP, as `rollmq serve` does." : "."));
    if (reply["type"] == "ERROR")
      throw Error("The gateway at " + address_ + " refused this client: " + reply.value("message", "") + ".");
    return reply;
  }

 private:
  static bool is_number(const std::string& text) {
    return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
  }

  std::string without_fingerprint(const std::string& place) {
    auto mark = place.find('#');
    if (mark == std::string::npos) return place;
    for (char digit : place.substr(mark + 1))
      if (digit != ':') fingerprint_ += static_cast<char>(std::tolower(static_cast<unsigned char>(digit)));
    if (fingerprint_.size() != 64 || fingerprint_.find_first_not_of("0123456789abcdef") != std::string::npos)
      throw UsageError("After # an address has the 64 hexadecimal digits of a SHA-256. Copy it from the run's log.");
    return place.substr(0, mark);
  }

  std::string address_, host_, port_, fingerprint_;
  bool uses_tls_;
  Socket socket_;
  std::optional<Tls> tls_;
};

}  // namespace detail
}  // namespace rollmq
