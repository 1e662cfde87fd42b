#nullable enable
using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading.Tasks;

namespace Rollmq.Internal
{
    // An event on its way to the gateway.
    internal sealed class Posted
    {
        public readonly string Json, Episode;
        public string? Agent; // null for the whole episode
        public bool AsksForAction, NeedsLastAction;
        public string IfRefused = ""; // what follows from that, since the caller has gone on meanwhile
        public TaskCompletionSource<Value>? Answer; // if the caller waits for it

        public Posted(string episode, string json) => (Episode, Json) = (episode, json);

        // The caller's continuations must not run on the client's thread.
        public static TaskCompletionSource<T> NewAnswer<T>() =>
            new TaskCompletionSource<T>(TaskCreationOptions.RunContinuationsAsynchronously);
    }

    // The client's side of docs/reference/client-protocol.md, without I/O or threads: it numbers events, packs them
    // into requests, and keeps them until the learner has their steps.
    internal sealed class RequestQueue
    {
        private const int MaxEvents = 4096, EnvelopeBytes = 100;
        private const long MaxQueuedBytes = 64 << 20;

        private readonly Queue<Posted> queued = new Queue<Posted>();
        private readonly Dictionary<long, (string Json, Value Keep)> kept = new Dictionary<long, (string, Value)>();
        private readonly List<Posted> unanswered = new List<Posted>();
        private string? request; // which holds `unanswered`
        private long requests, queuedBytes;

        public long Sent { get; private set; }
        public long Unacknowledged { get; private set; }
        public long Version { get; private set; } = -1;
        public long FlushEpoch { get; private set; } = -1;
        public int MaxBytes { get; set; }
        public int Queued => queued.Count;
        public int Unsent => queued.Count + unanswered.Count;

        // What the gateway has refused and no caller waits for.
        public List<string> Warnings { get; } = new List<string>();

        public void Add(IReadOnlyList<Posted> events)
        {
            long size = events.Sum(one => (long)one.Json.Length);
            if (queuedBytes + size > MaxQueuedBytes)
                throw new UsageException(
                    "The limit of 64 MiB of unsent events is reached. Wait for FlushAsync, then call again.");
            queuedBytes += size;
            foreach (Posted one in events) queued.Enqueue(one);
        }

        // The same text until it has been answered.
        public string NextRequest()
        {
            if (request != null) return request;
            var asking = new HashSet<(string Episode, string? Agent)>();
            int room = MaxBytes - EnvelopeBytes;
            while (queued.Count > 0 && unanswered.Count < MaxEvents)
            {
                Posted next = queued.Peek();
                bool fits = next.Json.Length < room;
                if (!fits && unanswered.Count > 0) break;
                if (next.NeedsLastAction && asking.Contains((next.Episode, next.Agent))) break;
                queuedBytes -= queued.Dequeue().Json.Length;
                if (!fits)
                {
                    Refuse(next, $"an event of {next.Json.Length} bytes is over the limit of {MaxBytes}");
                    continue;
                }
                room -= next.Json.Length + 1;
                unanswered.Add(next);
                if (!next.AsksForAction) continue;
                asking.Add((next.Episode, next.Agent));
                asking.Add((next.Episode, null));
            }
            string events = string.Join(",", unanswered.Select(one => one.Json));
            request = $"{{\"type\":\"EVENTS\",\"number\":{requests++},\"first\":{Sent},\"events\":[{events}]}}";
            Sent += unanswered.Count;
            return request;
        }

        public void Accept(Value reply)
        {
            IReadOnlyList<Value> results = reply["results"].Items;
            if (results.Count != unanswered.Count)
                throw new FormatException("it gave another number of results than there were events");
            (Version, FlushEpoch) = (reply["version"].AsLong(), reply["era"].AsLong());
            Unacknowledged = reply.Find("unacknowledged")?.AsLong() ?? 0;
            for (int index = 0; index < results.Count; index++)
            {
                var (one, result) = (unanswered[index], results[index]);
                if (result.Find("keep") is { IsNull: false } keep)
                    kept[Sent - results.Count + index] = (one.Json, keep);
                if (result.Find("error") is { } error) Refuse(one, error.AsString());
                else one.Answer?.TrySetResult(one.AsksForAction ? result["action"] : result);
            }
            foreach (Value range in reply.Find("forget")?.Items ?? Array.Empty<Value>())
            {
                long stop = Math.Min(range[1].AsLong(), Sent);
                for (long number = Math.Max(range[0].AsLong(), 0); number < stop; number++) kept.Remove(number);
            }
            unanswered.Clear();
            request = null;
        }

        private void Refuse(Posted one, string reason)
        {
            if (one.Answer != null)
                one.Answer.TrySetException(new UsageException($"The gateway refused the call: {reason}."));
            else Warnings.Add($"The gateway refused an event of episode {one.Episode}: {reason}.{one.IfRefused}");
        }

        // The messages for a gateway that does not know this client. Only `Accept` changes what they hold.
        public IEnumerable<string> Replays()
        {
            var entries = new List<string>();
            int room = MaxBytes - EnvelopeBytes;
            foreach (long number in kept.Keys.OrderBy(number => number))
            {
                string entry = $"{{\"number\":{number},\"keep\":{kept[number].Keep},\"event\":{kept[number].Json}}}";
                if (entries.Count == MaxEvents || (entries.Count > 0 && entry.Length >= room))
                {
                    yield return Replay(entries);
                    entries.Clear();
                    room = MaxBytes - EnvelopeBytes;
                }
                entries.Add(entry);
                room -= entry.Length + 1;
            }
            if (entries.Count > 0) yield return Replay(entries);
        }

        private static string Replay(List<string> entries) =>
            $"{{\"type\":\"REPLAY\",\"events\":[{string.Join(",", entries)}]}}";

        public void FailAll(Exception error)
        {
            foreach (Posted one in unanswered.Concat(queued)) one.Answer?.TrySetException(error);
        }
    }
}
