#nullable enable
using System.Collections.Generic;
using System.Globalization;
using System.Linq;
using Rollmq.Internal;

namespace Rollmq
{
    /// <summary>
    /// An action, a task or the spaces, as JSON. Reading it as what it is not throws a <see cref="UsageException"/>.
    /// </summary>
    public sealed class Value
    {
        // Null, a bool, a Number, a string, a List<Value> or a Dictionary<string, Value>.
        internal readonly object? Content;

        internal Value(object? content) => Content = content;

        /// <summary>Whether it is JSON's null, as the task of a run without tasks is.</summary>
        public bool IsNull => Content == null;

        /// <summary>The entries of a list, such as the action of a Tuple space.</summary>
        public IReadOnlyList<Value> Items => Content as List<Value> ?? throw NotA("list");

        /// <summary>The members of an object, such as a task or the action of a Dict space.</summary>
        public IReadOnlyDictionary<string, Value> Members =>
            Content as Dictionary<string, Value> ?? throw NotA("dictionary");

        /// <summary>A member of an object.</summary>
        public Value this[string key] => Find(key) ?? throw NotA($"dictionary with the key \"{key}\"");

        /// <summary>An entry of a list.</summary>
        public Value this[int index] =>
            index >= 0 && index < Items.Count ? Items[index] : throw NotA($"list with an entry {index}");

        /// <summary>A whole number, such as the action of a Discrete space.</summary>
        public int AsInt() => AsLong() == (int)AsLong() ? (int)AsLong() : throw NotA("32-bit integer");

        /// <summary>A whole number.</summary>
        public long AsLong() =>
            long.TryParse((Content as Number)?.Text, NumberStyles.Float, CultureInfo.InvariantCulture, out long whole)
                ? whole
                : throw NotA("whole number");

        /// <summary>Any number.</summary>
        public double AsDouble() =>
            Content is Number number ? double.Parse(number.Text, CultureInfo.InvariantCulture) : throw NotA("number");

        /// <summary>Any number.</summary>
        public float AsFloat() => (float)AsDouble();

        /// <summary>True or false.</summary>
        public bool AsBool() => Content is bool truth ? truth : throw NotA("boolean");

        /// <summary>A text.</summary>
        public string AsString() => Content as string ?? throw NotA("string");

        /// <summary>All numbers of nested lists, row by row, such as the action of a Box space.</summary>
        public float[] AsFloats() => Leaves().Select(leaf => leaf.AsFloat()).ToArray();

        /// <summary>The same for whole numbers, such as the action of a MultiDiscrete space.</summary>
        public int[] AsInts() => Leaves().Select(leaf => leaf.AsInt()).ToArray();

        /// <summary>Its JSON.</summary>
        public override string ToString() => JsonWriter.Write(this);

        internal Value? Find(string key) => Members.TryGetValue(key, out Value? found) ? found : null;

        private IEnumerable<Value> Leaves() =>
            Content is List<Value> items ? items.SelectMany(item => item.Leaves()) : new[] { this };

        private UsageException NotA(string kind)
        {
            string json = ToString();
            if (json.Length > 100) json = json.Substring(0, 100) + "...";
            return new UsageException($"{json} is not a {kind}.");
        }
    }
}
