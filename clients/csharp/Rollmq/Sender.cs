#nullable enable
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.Security.Cryptography;
using System.Text;
using System.Threading;
using System.Threading.Tasks;

namespace Rollmq.Internal
{
    // The thread that does all of a client's I/O. It never holds the lock while it waits for the network.
    internal sealed class Sender
    {
        private const int Protocol = 2;
        private const int RetryMilliseconds = 100; // between two tries to connect
        private const int IdleMilliseconds = 100; // that a lone reward waits, and between two idle requests
        private const int AttemptMilliseconds = 20_000; // after which a silent connection is replaced
        private const int NoticeMilliseconds = 5_000;

        private readonly object gate = new object();
        private readonly RequestQueue queue = new RequestQueue();
        private readonly List<TaskCompletionSource<bool>> flushes = new List<TaskCompletionSource<bool>>();
        private readonly TaskCompletionSource<Value> spaces = Posted.NewAnswer<Value>();
        private readonly TaskCompletionSource<bool> ended = Posted.NewAnswer<bool>();
        private readonly Address address;
        private readonly Connection connection;
        private readonly TimeSpan timeout;
        private readonly string token, name, id = Guid.NewGuid().ToString("N");
        private readonly Action<string> log;
        private RollmqException? failure;
        private bool urgent, closing;
        private volatile bool connected;

        // Only the thread uses these.
        private readonly Stopwatch silence = new Stopwatch();
        private string session = "";
        private string? run; // its spaces and its mapping of agents

        public Sender(Address address, TimeSpan timeout, string token, string name, Action<string> log)
        {
            (this.address, this.timeout, this.token, this.name, this.log) = (address, timeout, token, name, log);
            connection = new Connection(address);
            new Thread(Run) { Name = "rollmq", IsBackground = true }.Start();
        }

        public bool IsConnected => connected;
        public Task<Value> Spaces => spaces.Task;
        public long Version { get { lock (gate) return queue.Version; } }
        public long FlushEpoch { get { lock (gate) return queue.FlushEpoch; } }

        // Events that are not `urgent` wait a moment for others, which saves a round trip.
        public void Post(bool urgent, params Posted[] events)
        {
            lock (gate)
            {
                ThrowIfEnded();
                queue.Add(events);
                if (urgent) Wake();
            }
        }

        public Task Flush()
        {
            lock (gate)
            {
                ThrowIfEnded();
                var done = Posted.NewAnswer<bool>();
                flushes.Add(done);
                Wake();
                return done.Task;
            }
        }

        public Task<bool> Close(TimeSpan limit)
        {
            lock (gate)
            {
                if (failure == null && !closing && !HasWork) End(Closed());
                if (failure == null) Task.Delay(limit).ContinueWith(_ => End(Closed()), TaskScheduler.Default);
                closing = true;
                Wake();
                return ended.Task;
            }
        }

        private bool HasWork => queue.Unsent > 0 || queue.Unacknowledged > 0 || flushes.Count > 0;

        private static UsageException Closed() => new UsageException("This client is closed. Make a new one.");

        private void ThrowIfEnded()
        {
            if (failure != null || closing) throw failure ?? Closed();
        }

        private void Wake()
        {
            urgent = true;
            Monitor.Pulse(gate);
        }

        private void End(RollmqException error)
        {
            bool delivered;
            lock (gate)
            {
                if (failure != null) return;
                (failure, connected, delivered) = (error, false, queue.Unsent == 0 && queue.Unacknowledged == 0);
                queue.FailAll(error);
                flushes.ForEach(flush => flush.TrySetException(error));
                spaces.TrySetException(error);
                Wake();
            }
            if (!(error is UsageException)) Log(error.Message);
            if (!delivered) Log($"The client has ended with {queue.Unsent} unanswered events, and " +
                    $"{queue.Unacknowledged} steps that the learner has not acknowledged.");
            ended.TrySetResult(delivered);
            ThreadPool.QueueUserWorkItem(_ => connection.Close()); // which may wait for a read to end
        }

        private void Log(string message)
        {
            try
            {
                log(message);
            }
            catch (Exception error)
            {
                Console.Error.WriteLine($"rollmq: {message} The client's log threw: {error.Message}");
            }
        }

        private void Run()
        {
            try
            {
                Retrying(() => { });
                while (WaitForWork()) Retrying(Exchange);
                End(Closed());
            }
            catch (Exception error) when (error is FormatException || error is UsageException)
            {
                End(new RollmqException($"What answers at {address} is not a rollmq gateway: {error.Message}", error));
            }
            catch (Exception error) // an exception that left this thread would end the game
            {
                End(error as RollmqException ?? new RollmqException($"The client has failed: {error.Message}", error));
            }
            finally
            {
                connection.Close();
            }
        }

        // While steps are unacknowledged it asks now and then, and so notices a dead gateway even if the game is idle.
        private bool WaitForWork()
        {
            lock (gate)
            {
                while (failure == null && (HasWork || !closing))
                {
                    if (!urgent) Monitor.Wait(gate, IdleMilliseconds);
                    urgent = false;
                    if (HasWork) return failure == null;
                }
                return false;
            }
        }

        private void Exchange()
        {
            string request;
            int leftOver, earlierFlushes;
            lock (gate)
            {
                request = queue.NextRequest();
                (leftOver, earlierFlushes) = (queue.Queued, flushes.Count);
            }
            Value reply = Ask(request, "RESULTS");
            string[] warnings;
            lock (gate)
            {
                queue.Accept(reply);
                warnings = queue.Warnings.ToArray();
                queue.Warnings.Clear();
            }
            Array.ForEach(warnings, Log);
            lock (gate)
            {
                urgent |= leftOver > 0;
                if (leftOver > 0) return;
                flushes.GetRange(0, earlierFlushes).ForEach(flush => flush.TrySetResult(true));
                flushes.RemoveRange(0, earlierFlushes);
            }
        }

        private void Retrying(Action action)
        {
            silence.Restart();
            for (bool told = false; ; Thread.Sleep(RetryMilliseconds))
            {
                try
                {
                    lock (gate)
                        if (failure != null) throw failure;
                    if (!connected) Connect();
                    action();
                    return;
                }
                catch (Exception error) when (Connection.IsLoss(error))
                {
                    connected = false;
                    connection.Close();
                    string cause = error.GetBaseException().Message.TrimEnd('.');
                    if (MillisecondsLeft() <= RetryMilliseconds)
                        throw new GatewayTimeoutException(
                            $"No answer from {address} within the client's timeout ({cause}). " +
                            "Start `rollmq train --external`, whose --listen is this address. " +
                            "A gateway waits for its first policy, and may wait for each update.");
                    if (told || silence.ElapsedMilliseconds < NoticeMilliseconds) continue;
                    told = true;
                    Log($"Waiting for a gateway at {address} ({cause}).");
                }
            }
        }

        private int MillisecondsLeft() =>
            timeout == Timeout.InfiniteTimeSpan
                ? AttemptMilliseconds
                : (int)Math.Clamp((timeout - silence.Elapsed).TotalMilliseconds, 1, AttemptMilliseconds);

        private Value Ask(string message, params string[] types)
        {
            Value answer = connection.Ask(message, MillisecondsLeft());
            string type = answer["type"].AsString();
            if (Array.IndexOf(types, type) >= 0) return answer;
            throw new FormatException($"it answered {type} in place of {types[0]}");
        }

        private void Connect()
        {
            connection.Open(MillisecondsLeft());
            Value welcome = Ask(Hello(null), "WELCOME", "CHALLENGE");
            if (welcome["type"].AsString() == "CHALLENGE")
            {
                using var hmac = new HMACSHA256(Encoding.UTF8.GetBytes(token));
                byte[] proof = hmac.ComputeHash(Encoding.UTF8.GetBytes(welcome["nonce"].AsString()));
                welcome = Ask(Hello(Connection.Hex(proof)), "WELCOME");
            }
            string found = $"{welcome["spaces"]} {welcome["agent_policies"]}";
            if (found != (run ??= found))
                throw new RollmqException($"The run at {address} now has other spaces. Make a new Client.");
            queue.MaxBytes = welcome["max_bytes"].AsInt();
            if (welcome["session"].AsString() != session)
            {
                foreach (string replay in queue.Replays())
                {
                    Ask(replay, "REPLAYED");
                    silence.Restart(); // or a long replay could never end
                }
                session = welcome["session"].AsString();
            }
            lock (gate) connected = failure == null;
            spaces.TrySetResult(welcome["spaces"]);
        }

        // A web server answers the empty line at once, and would otherwise wait for more.
        private string Hello(string? proof) =>
            JsonWriter.WriteObject(
                ("type", "HELLO"), ("protocol", Protocol), ("client", id), ("name", name),
                ("session", session), ("sent", queue.Sent), ("proof", proof)) + "\r\n\r\n";
    }
}
