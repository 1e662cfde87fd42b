#nullable enable
using System;

namespace Rollmq
{
    /// <summary>
    /// The base of the client's errors. One that is no <see cref="UsageException"/> has ended the client.
    /// </summary>
    public class RollmqException : Exception
    {
        internal RollmqException(string message, Exception? cause = null) : base(message, cause) { }
    }

    /// <summary>A call was refused, and has changed nothing.</summary>
    public sealed class UsageException : RollmqException
    {
        internal UsageException(string message) : base(message) { }
    }

    /// <summary>No gateway has answered within the client's timeout.</summary>
    public sealed class GatewayTimeoutException : RollmqException
    {
        internal GatewayTimeoutException(string message) : base(message) { }
    }
}
