// rollmq's client for simulators in C++17 that own their loop. docs/how-to/simulators/cpp-client.md is its manual.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "rollmq/request_queue.hpp"

namespace rollmq {

// One that is destroyed before its end is abandoned, and expires at the gateway.
class Episode {
 public:
  Episode(Episode&&) = default;
  Episode& operator=(Episode other) {
    std::swap(requests_, other.requests_);
    std::swap(state_, other.state_);
    return *this;
  }

  // Null if the run has no tasks.
  const Json& task() const { return state_.task; }
  // Whether the tasks have changed since it began. It still gets actions, but its rows are dropped.
  bool is_stale() const { return state_.flush_epoch != requests_->flush_epoch; }

  Json get_action(const Json& obs, const std::string& agent = "", const Json& mask = nullptr) {
    return ask({event("act", {{"obs", obs}, {"agent", agent}, {"mask", mask}})})[0]["action"];
  }

  // For all agents that act in this tick. An agent joins the episode with its first observation.
  std::map<std::string, Json> get_actions(const std::map<std::string, Json>& observations,
                                          std::map<std::string, Json> masks = {}) {
    std::vector<Json> events;
    for (const auto& [agent, obs] : observations)
      events.push_back(event("act", {{"obs", obs}, {"agent", agent}, {"mask", masks[agent]}}));
    auto results = ask(events);
    std::map<std::string, Json> actions;
    for (const auto& [agent, obs] : observations) actions.emplace(agent, results[actions.size()]["action"]);
    return actions;
  }

  // Records an action chosen elsewhere.
  void log_action(const Json& obs, const Json& action, const std::string& agent = "", const Json& mask = nullptr,
                  std::optional<double> logp = {}) {
    if (action.is_null()) throw UsageError("A logged action cannot be null. Use get_action to have one chosen.");
    auto known = logp ? number(*logp, "logp") : Json();
    ask({event("act", {{"obs", obs}, {"action", action}, {"agent", agent}, {"mask", mask}, {"logp", known}})});
  }

  // Adds to the reward of the agent's last action. It is sent with the next call that needs an answer.
  void add_reward(double reward, const std::string& agent = "") {
    Json fields = {{"reward", number(reward, "A reward")}, {"agent", agent}};
    requests_->queue(requests_->make({event("reward", fields)}, false));
  }

  // `obs` is its last, which matters if it is `truncated`. Its name may be used again.
  void end_agent(const std::string& agent, const Json& obs = nullptr, bool truncated = false) {
    ask({event("end", {{"agent", agent}, {"obs", obs}, {"truncated", truncated}})});
  }

  // Ends all agents that are left. Only a run without agents takes `obs` here.
  void end(const Json& obs = nullptr, bool truncated = false) {
    ask({event("end", {{"obs", obs}, {"truncated", truncated}})});
    state_.over = true;
  }

 private:
  friend class Client;

  Episode(std::shared_ptr<detail::RequestQueue> requests, std::string id, bool training)
      : requests_(std::move(requests)) {
    state_.id = std::move(id);
    Json result = ask({event("start", {{"training", training}})})[0];
    state_.flush_epoch = result["began"][0];
    state_.task = result["task"];
  }

  static Json number(double value, const std::string& what) {
    if (!(std::fabs(value) <= 3e38)) throw UsageError(what + " must be finite, not " + std::to_string(value) + ".");
    return value;
  }

  // JSON would write NaN and infinity as null, and the gateway could not name the cause.
  static bool finite(const Json& value) {
    if (value.is_structured()) return std::all_of(value.begin(), value.end(), finite);
    return !value.is_number_float() || std::isfinite(value.get<double>());
  }

  Json event(const char* kind, Json fields) const {
    for (const auto& field : fields.items())
      if (!finite(field.value())) throw UsageError(field.key() + " must be finite, but it holds NaN or infinity.");
    if (!requests_ || state_.over) throw UsageError("This episode is over. Start another.");
    fields["do"] = kind;
    fields["episode"] = state_.id;
    return fields;
  }

  // A call that repeats one which timed out waits for that one's answer, so that it makes no second row.
  std::vector<Json> ask(const std::vector<Json>& events) {
    auto post = requests_->make(events, true);
    auto& earlier = state_.unanswered;
    auto same = [](const auto& one, const auto& other) { return one->text == other->text; };
    if (!std::equal(post.begin(), post.end(), earlier.begin(), earlier.end(), same)) {
      requests_->wait(earlier);  // the gateway takes no second observation before it has answered the first
      requests_->queue(earlier = post);
    }
    requests_->wait(earlier);
    std::vector<Json> results;
    for (const auto& one : std::exchange(earlier, {})) {
      if (one->result->contains("error")) throw UsageError(one->result->value("error", "") + ".");
      results.push_back(*one->result);
    }
    return results;
  }

  std::shared_ptr<detail::RequestQueue> requests_;
  struct {
    std::string id;
    long long flush_epoch = -1;
    Json task;
    bool over = false;
    detail::Post unanswered;
  } state_;
};

// A client and its episodes belong to one thread at a time.
class Client {
 public:
  // Waits for a run that has not started yet. `timeout`, in seconds, bounds each wait for an answer.
  // `name` is what `rollmq status` calls this client.
  explicit Client(const std::string& address = "127.0.0.1:7878", double timeout = 60,
                  const char* token = std::getenv("ROLLMQ_TOKEN"), const std::string& name = "")
      : requests_(std::make_shared<detail::RequestQueue>(address, timeout, token ? token : "", name)) {}
  Client(Client&&) = default;
  Client& operator=(Client&&) = default;

  // Without `training` it gets the most likely actions, and makes no rows.
  Episode start_episode(bool training = true) { return Episode(requests_, std::to_string(started_++), training); }

  // Sends the rewards that are queued.
  void flush() { requests_->flush(); }

  // Of the run's policy, when the gateway last answered.
  long long version() const { return requests_->version; }

  // As in a spaces file, under "policies".
  const Json& spaces() const { return requests_->welcome["spaces"]; }

 private:
  std::shared_ptr<detail::RequestQueue> requests_;
  long long started_ = 0;
};

}  // namespace rollmq
