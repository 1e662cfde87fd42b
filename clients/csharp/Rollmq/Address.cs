#nullable enable
using System.Text.RegularExpressions;

namespace Rollmq.Internal
{
    // HOST:PORT, tls://HOST:PORT or tls://HOST:PORT#FINGERPRINT.
    internal sealed class Address
    {
        private static readonly Regex Form = new Regex(
            @"^(?<tls>tls://)?(\[(?<host>[^\]\s]+)\]|(?<host>[^:/#\s\[\]]{1,253}))" +
            @":(?<port>[0-9]{1,5})(?(tls)(#(?<pin>[0-9a-fA-F]{64}))?)\z");

        public readonly string Host, Fingerprint;
        public readonly int Port;
        public readonly bool UsesTls;

        public Address(string text)
        {
            Match match = Form.Match(text ?? "");
            Port = match.Success ? int.Parse(match.Groups["port"].Value) : 0;
            if (Port < 1 || Port > 65535)
                throw new UsageException(
                    $"\"{text}\" is not an address. Write HOST:PORT, tls://HOST:PORT or " +
                    "tls://HOST:PORT#FINGERPRINT, as the run's log does.");
            Host = match.Groups["host"].Value;
            Fingerprint = match.Groups["pin"].Value.ToLowerInvariant();
            UsesTls = match.Groups["tls"].Success;
        }

        public override string ToString() => Host.Contains(":") ? $"[{Host}]:{Port}" : $"{Host}:{Port}";
    }
}
