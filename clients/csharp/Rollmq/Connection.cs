#nullable enable
using System;
using System.Globalization;
using System.IO;
using System.Net;
using System.Net.Security;
using System.Net.Sockets;
using System.Security.Authentication;
using System.Security.Cryptography;
using System.Security.Cryptography.X509Certificates;
using System.Text;
using System.Threading;

namespace Rollmq.Internal
{
    // The socket, TLS and the framing. Its calls block. One thread makes them, and any thread may call Close.
    internal sealed class Connection
    {
        private const int HeaderBytes = 8;
        private readonly Address address;
        private volatile Socket? socket;
        private Stream? stream;

        public Connection(Address address) => this.address = address;

        // Whether to connect again may help.
        public static bool IsLoss(Exception error) =>
            error is IOException || error is SocketException || error is ObjectDisposedException;

        public void Open(int milliseconds)
        {
            stream?.Dispose();
            IPAddress[] hosts = IPAddress.TryParse(address.Host, out IPAddress? literal)
                ? new[] { literal! }
                : Dns.GetHostAddresses(address.Host);
            for (int index = 0; ; index++)
            {
                if (index == hosts.Length) throw new IOException($"{address.Host} has no address");
                try
                {
                    stream = Connect(hosts[index], Math.Max(milliseconds / hosts.Length, 1));
                    break;
                }
                catch (Exception error) when (IsLoss(error) && index + 1 < hosts.Length)
                {
                    Close();
                }
            }
            stream.ReadTimeout = stream.WriteTimeout = milliseconds;
            if (address.UsesTls) Secure(stream);
        }

        private Stream Connect(IPAddress host, int milliseconds)
        {
            Socket opened = socket = new Socket(host.AddressFamily, SocketType.Stream, ProtocolType.Tcp);
            opened.NoDelay = true;
            using (new Timer(_ => opened.Close(), null, milliseconds, Timeout.Infinite))
                opened.Connect(host, address.Port);
            return new NetworkStream(opened, ownsSocket: true);
        }

        private void Secure(Stream plain)
        {
            string? refusal = null;
            var secured = new SslStream(
                plain, false, (_, certificate, _, faults) => (refusal = Refusal(certificate, faults)) == null);
            stream = secured;
            try
            {
                secured.AuthenticateAsClient(address.Host);
            }
            catch (Exception error) when (refusal != null)
            {
                throw new RollmqException($"The certificate at {address} {refusal}", error);
            }
            catch (AuthenticationException error)
            {
                if (IsLoss(error.GetBaseException())) throw new IOException(error.GetBaseException().Message);
                throw new RollmqException(
                    $"TLS with {address} failed. Give the run --tls-cert, or leave out tls://.", error);
            }
        }

        private string? Refusal(X509Certificate? certificate, SslPolicyErrors faults)
        {
            if (address.Fingerprint == "")
                return faults == SslPolicyErrors.None
                    ? null
                    : $"is not trusted ({faults}). Add its #FINGERPRINT from the run's log to the address.";
            using var sha256 = SHA256.Create();
            string found = Hex(sha256.ComputeHash(certificate?.GetRawCertData() ?? Array.Empty<byte>()));
            return found == address.Fingerprint
                ? null
                : $"has the fingerprint {found}, and not the one in the client's address. " +
                  "Copy the address from the run's log.";
        }

        public static string Hex(byte[] bytes) => BitConverter.ToString(bytes).Replace("-", "").ToLowerInvariant();

        /// <exception cref="FormatException">The answer is not in the protocol's framing.</exception>
        public Value Ask(string message, int milliseconds)
        {
            stream!.ReadTimeout = stream.WriteTimeout = milliseconds;
            byte[] frame = Encoding.ASCII.GetBytes($"{message.Length:D8}{message}");
            stream.Write(frame, 0, frame.Length);
            string header = Read(HeaderBytes);
            if (!int.TryParse(header, NumberStyles.None, CultureInfo.InvariantCulture, out int length))
                throw new FormatException(header.StartsWith("HTTP/", StringComparison.Ordinal)
                    ? "it speaks HTTP, as `rollmq serve` does"
                    : "its answer does not start with a length");
            Value answer = JsonReader.Read(Read(length));
            if (answer["type"].AsString() != "ERROR") return answer;
            throw new RollmqException($"The gateway at {address} refused this client: {answer["message"].AsString()}.");
        }

        private string Read(int length)
        {
            var bytes = new byte[length];
            for (int filled = 0, count; filled < length; filled += count)
                if ((count = stream!.Read(bytes, filled, length - filled)) == 0)
                    throw new IOException("the gateway closed the connection");
            return Encoding.UTF8.GetString(bytes);
        }

        // This also ends a call that is under way.
        public void Close() => socket?.Close();
    }
}
