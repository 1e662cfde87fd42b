#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading.Tasks;
using Rollmq.Internal;

namespace Rollmq
{
    /// <summary>
    /// One episode, whose calls take effect in their order. Each call copies its values, so arrays may be used again at
    /// once.
    /// In a run without agents, leave out <c>agent</c>.
    /// </summary>
    public sealed class Episode
    {
        private readonly Sender sender;
        private readonly string id;
        private readonly Task<Value> started;
        private volatile bool over;

        internal Episode(Sender sender, string id, bool training)
        {
            (this.sender, this.id) = (sender, id);
            Posted start = Event("start", null, ("training", training));
            started = (start.Answer = Posted.NewAnswer<Value>()).Task;
            sender.Post(urgent: false, start);
        }

        /// <summary>
        /// Whether the run's tasks have changed since it began. It still gets actions, but its rows are dropped.
        /// </summary>
        public bool IsStale =>
            started.IsCompletedSuccessfully && started.Result["began"][0].AsLong() != sender.FlushEpoch;

        /// <summary>The episode's task, which is null in a run without tasks.</summary>
        public async Task<Value> GetTaskAsync()
        {
            if (!started.IsCompleted) sender.Post(urgent: true);
            return (await started.ConfigureAwait(false)).Find("task") ?? new Value(null);
        }

        /// <summary>
        /// Asks for an action within the space's bounds. An agent joins the episode with its first observation.
        /// </summary>
        public Task<Value> GetActionAsync(object obs, string agent = "", object? mask = null)
        {
            Posted question = Question(obs, agent, mask);
            sender.Post(urgent: true, question);
            return question.Answer!.Task;
        }

        /// <summary>
        /// The same for all agents that act in one tick, in one round trip. If one is refused, the others' steps still
        /// count.
        /// </summary>
        public Task<Dictionary<string, Value>> GetActionsAsync<T>(
            IReadOnlyDictionary<string, T> observations, IReadOnlyDictionary<string, bool[]>? masks = null)
        {
            Posted[] questions = observations
                .Select(pair => Question(pair.Value, pair.Key, masks?.GetValueOrDefault(pair.Key)))
                .ToArray();
            sender.Post(urgent: true, questions);
            return ByAgent(questions);
        }

        private static async Task<Dictionary<string, Value>> ByAgent(Posted[] questions)
        {
            await Task.WhenAll(questions.Select(one => one.Answer!.Task)).ConfigureAwait(false);
            return questions.ToDictionary(one => one.Agent!, one => one.Answer!.Task.Result);
        }

        /// <summary>Records an action that was chosen elsewhere, with its log-probability if that is known.</summary>
        public void LogAction(object obs, object action, string agent = "", object? mask = null, double? logp = null)
        {
            if (action == null || action is Value { IsNull: true })
                throw new UsageException("A logged action cannot be null. GetActionAsync has one chosen.");
            sender.Post(urgent: false, Act(obs, agent, mask, action, logp));
        }

        /// <summary>Adds to the reward of the agent's last action.</summary>
        public void AddReward(double reward, string agent = "")
        {
            if (!(Math.Abs(reward) <= 3e38))
                throw new UsageException($"A reward must be a finite float, not {reward}.");
            sender.Post(urgent: false, Event("reward", agent ?? "", ("reward", reward)));
        }

        /// <summary>
        /// Ends one agent, whose name may be used again. Its last observation matters if it is truncated.
        /// </summary>
        public void EndAgent(string agent, object? obs = null, bool truncated = false) =>
            sender.Post(urgent: false, Event("end", agent ?? "", ("obs", obs), ("truncated", truncated)));

        /// <summary>
        /// Ends the episode and all agents that are left. Only a run without agents takes an observation here.
        /// </summary>
        public void End(object? obs = null, bool truncated = false)
        {
            sender.Post(urgent: false, Event("end", null, ("obs", obs), ("truncated", truncated)));
            over = true;
        }

        private Posted Question(object? obs, string agent, object? mask)
        {
            Posted question = Act(obs, agent, mask, null, null);
            question.AsksForAction = true;
            question.Answer = Posted.NewAnswer<Value>();
            return question;
        }

        private Posted Act(object? obs, string agent, object? mask, object? action, double? logp)
        {
            if (obs == null) throw new UsageException("obs cannot be null.");
            return Event("act", agent ?? "", ("obs", obs), ("mask", mask), ("action", action), ("logp", logp));
        }

        private Posted Event(string kind, string? agent, params (string, object?)[] fields)
        {
            if (over) throw new UsageException("This episode is over. Start another.");
            var head = new (string, object?)[] { ("do", kind), ("episode", id), ("agent", agent) };
            string json = JsonWriter.WriteObject(head.Concat(fields).ToArray());
            string ifRefused = kind switch
            {
                "act" => " Rewards for that step go to the agent's action before it.",
                "end" when agent == null => " Its last steps are dropped when it expires.",
                "end" => " The agent has not ended.",
                _ => "",
            };
            return new Posted(id, json) { Agent = agent, NeedsLastAction = kind != "reward", IfRefused = ifRefused };
        }
    }
}
