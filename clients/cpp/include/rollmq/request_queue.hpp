// Brings events to the learner once each, across timeouts and restarts. Users include client.hpp.
#pragma once

#include <deque>
#include <iostream>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "rollmq/connection.hpp"

namespace rollmq::detail {

struct Posted {
  std::string text;
  bool awaited;
  std::optional<Json> result;
};
using Post = std::vector<std::shared_ptr<Posted>>;

class RequestQueue {
 public:
  static constexpr size_t kMaxEvents = 4096, kEnvelope = 100;

  Json welcome;
  long long version = -1, flush_epoch = -1;

  RequestQueue(const std::string& address, double timeout, std::string token, const std::string& name)
      : connection_(address), timeout_(timeout), token_(std::move(token)) {
    if (!(timeout > 0 && timeout <= 1e9)) throw UsageError("The timeout is a number of seconds above 0.");
    std::random_device random;
    std::string bytes;
    while (bytes.size() < 16) bytes += static_cast<char>(random());
    hello_ = {{"type", "HELLO"}, {"protocol", 2}, {"client", hexadecimal(bytes)}, {"name", name}, {"session", ""}};
    retrying(after(timeout), [] {});
  }

  // Nobody could send its finished steps again after this, so it waits a little for the learner to have them.
  ~RequestQueue() {
    try {
      for (auto deadline = after(2); (!queue_.empty() || unacknowledged_) && Clock::now() < deadline;) {
        retrying(deadline, [&] { send(deadline); });
        if (queue_.empty() && unacknowledged_) std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    } catch (const std::exception&) {  // the run may have ended
    }
    if (!queue_.empty() || unacknowledged_)
      std::cerr << "rollmq: the client has ended with " << queue_.size() << " unanswered events, and "
                << unacknowledged_ << " steps that the learner has not acknowledged. They may be lost.\n";
  }

  // All of them or none.
  Post make(const std::vector<Json>& events, bool awaited) const {
    Post post;
    for (const auto& event : events) {
      post.push_back(std::make_shared<Posted>(Posted{dump(event), awaited, {}}));
      if (post.back()->text.size() + kEnvelope >= welcome["max_bytes"])
        throw UsageError("A step is over the limit of " + welcome["max_bytes"].dump() + " bytes. Check its shape.");
    }
    return post;
  }

  void queue(const Post& post) { queue_.insert(queue_.end(), post.begin(), post.end()); }

  void wait(const Post& post) {
    auto deadline = after(timeout_);
    for (const auto& one : post)
      while (!one->result) retrying(deadline, [&] { send(deadline); });
  }

  void flush() {
    auto deadline = after(timeout_);
    do retrying(deadline, [&] { send(deadline); });
    while (!queue_.empty());
  }

 private:
  static Clock::time_point after(double seconds) {
    return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  static std::string dump(const Json& value) try {
    return value.dump();
  } catch (const Json::type_error&) {
    throw UsageError("Names and keys must be UTF-8.");
  }

  template <class Action>
  void retrying(Clock::time_point deadline, Action action) {
    constexpr std::chrono::milliseconds pause(100);
    while (true) try {
        if (!connection_.is_open()) connect(deadline);
        return action();
      } catch (const ConnectionLost& lost) {
        connection_.close();
        if (Clock::now() + pause >= deadline)
          throw Timeout("No answer from a gateway at " + connection_.address() + " within the client's timeout: " +
                        lost.what() + ". Is this the --listen of a running `rollmq train --external`?");
        std::this_thread::sleep_for(pause);
      } catch (...) {
        connection_.close();
        throw;
      }
  }

  void connect(Clock::time_point deadline) {
    connection_.open(deadline);
    auto hello = hello_;
    hello["sent"] = first_ + in_flight_.value_or(0);
    // A web server answers an empty line at once, and would otherwise wait for more.
    auto greet = [&] { return connection_.request(dump(hello) + "\r\n\r\n", deadline); };
    auto other = greet();
    if (other["type"] == "CHALLENGE") {
      hello["proof"] = hexadecimal(hmac_sha256(token_, other.value("nonce", "")));
      other = greet();
    }
    if (other["type"] != "WELCOME") throw Error("What answers at " + connection_.address() + " is not a rollmq gateway.");
    if (!welcome.is_null() &&
        (other["spaces"] != welcome["spaces"] || other["agent_policies"] != welcome["agent_policies"]))
      throw Error("The run at " + connection_.address() + " now has other spaces. Make a new Client.");
    if (other["session"] != hello_["session"]) replay(other["max_bytes"]);
    hello_["session"] = other["session"];
    welcome = std::move(other);
  }

  void replay(size_t max_bytes) {
    for (auto next = kept_.begin(); next != kept_.end();) {
      std::string entries = (next++)->second;
      for (size_t count = 1; count < kMaxEvents && next != kept_.end(); ++count, ++next) {
        if (entries.size() + next->second.size() >= max_bytes) break;
        entries.append(",").append(next->second);
      }
      // Each has the whole timeout, or a long replay would begin again for ever.
      connection_.request(R"({"type":"REPLAY","events":[)" + entries + "]}", after(timeout_));
    }
  }

  void send(Clock::time_point deadline) {
    if (!in_flight_) {
      size_t count = 0, bytes = kEnvelope, most = welcome["max_bytes"];
      while (count < queue_.size() && count < kMaxEvents && (bytes += queue_[count]->text.size() + 1) <= most) ++count;
      in_flight_ = count;
      ++number_;
    }
    auto body = R"({"type":"EVENTS","number":)" + std::to_string(number_) + R"(,"first":)" + std::to_string(first_) +
                R"(,"events":[)";
    for (size_t index = 0; index < *in_flight_; ++index) body.append(index ? "," : "").append(queue_[index]->text);
    auto reply = connection_.request(body + "]}", deadline);
    if (reply["results"].size() != *in_flight_)
      throw Error("What answers at " + connection_.address() + " is not a rollmq gateway.");
    version = reply["version"];
    flush_epoch = reply["era"];
    unacknowledged_ = reply["unacknowledged"];
    for (auto& result : reply["results"]) {
      auto& posted = *queue_.front();
      if (result.contains("keep"))
        kept_[first_] = R"({"number":)" + std::to_string(first_) + R"(,"keep":)" + result["keep"].dump() +
                        R"(,"event":)" + posted.text + "}";
      if (result.contains("error") && !posted.awaited)
        std::cerr << "rollmq: the gateway refused " << posted.text << ": " << result["error"] << '\n';
      posted.result = std::move(result);
      queue_.pop_front();
      ++first_;
    }
    for (const auto& range : reply["forget"])
      for (auto next = kept_.lower_bound(range.at(0)); next != kept_.end() && next->first < range.at(1);)
        next = kept_.erase(next);
    in_flight_.reset();
  }

  Connection connection_;
  double timeout_;
  std::string token_;
  Json hello_;
  std::deque<std::shared_ptr<Posted>> queue_;
  std::optional<size_t> in_flight_;  // how many of the queue's first events the unanswered request holds
  unsigned long long number_ = 0;    // of the last request
  unsigned long long first_ = 0;     // the number of the queue's first event
  std::map<unsigned long long, std::string> kept_;  // by number, each as an entry of a REPLAY
  long long unacknowledged_ = 0;
};

}  // namespace rollmq::detail
