// rollmq's client for simulators in C# that own their loop. docs/how-to/simulators/csharp-client.md is its manual.
#nullable enable
using System;
using System.Threading;
using System.Threading.Tasks;
using Rollmq.Internal;

namespace Rollmq
{
    /// <summary>A connection to a run's gateway. No call waits for the network, and any thread may make one.</summary>
    public sealed class Client : IDisposable
    {
        private const int MaxNameLength = 100;
        private readonly Sender sender;
        private long episodes;

        /// <summary>Starts to connect in the background. The run need not have started yet.</summary>
        /// <param name="address">HOST:PORT, tls://HOST:PORT or tls://HOST:PORT#FINGERPRINT, as in the run's
        /// log.</param>
        /// <param name="timeout">How long no gateway may answer before the client ends. By default, one minute.</param>
        /// <param name="token">The run's secret. By default, the environment variable ROLLMQ_TOKEN.</param>
        /// <param name="name">What the run's status and warnings call this client.</param>
        /// <param name="log">Gets warnings, on any thread. By default they go to standard error.</param>
        public Client(
            string address = "127.0.0.1:7878",
            TimeSpan? timeout = null,
            string? token = null,
            string name = "",
            Action<string>? log = null)
        {
            if (timeout <= TimeSpan.Zero && timeout != Timeout.InfiniteTimeSpan)
                throw new UsageException("The timeout must be positive, or Timeout.InfiniteTimeSpan.");
            if (name?.Length > MaxNameLength)
                throw new UsageException($"A client's name has at most {MaxNameLength} characters.");
            JsonWriter.WriteObject(("name", name)); // so that a bad one is refused here, and not on the client's thread
            sender = new Sender(
                new Address(address),
                timeout ?? TimeSpan.FromMinutes(1),
                token ?? Environment.GetEnvironmentVariable("ROLLMQ_TOKEN") ?? "",
                name ?? "",
                log ?? (message => Console.Error.WriteLine($"rollmq: {message}")));
        }

        /// <summary>Whether a gateway has welcomed the client, and the connection is not known to be lost.</summary>
        public bool IsConnected => sender.IsConnected;

        /// <summary>The version of the run's policy when the gateway last answered, or -1 before that.</summary>
        public long Version => sender.Version;

        /// <summary>The run's spaces, as in a spaces file under the key "policies".</summary>
        public Task<Value> GetSpacesAsync() => sender.Spaces;

        /// <summary>
        /// Any number of episodes may run at once. Without training, one gets the most likely actions and makes no
        /// rows.
        /// </summary>
        public Episode StartEpisode(bool training = true) =>
            new Episode(sender, Interlocked.Increment(ref episodes).ToString(), training);

        /// <summary>Completes once the gateway has answered all earlier calls.</summary>
        public Task FlushAsync() => sender.Flush();

        /// <summary>
        /// Sends what is queued, waits for the learner to acknowledge all finished steps, and disconnects.
        /// </summary>
        /// <param name="limit">How long that may take. By default, five seconds.</param>
        /// <returns>Whether everything has arrived.</returns>
        public Task<bool> CloseAsync(TimeSpan? limit = null) => sender.Close(limit ?? TimeSpan.FromSeconds(5));

        /// <summary>Starts <see cref="CloseAsync"/>, and does not wait for it.</summary>
        public void Dispose() => CloseAsync();
    }
}
