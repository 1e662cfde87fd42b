#nullable enable
using System;
using System.Collections.Generic;
using System.Globalization;
using System.Text;

namespace Rollmq.Internal
{
    // Kept as text, because a double cannot hold every long.
    internal sealed class Number
    {
        public readonly string Text;

        public Number(string text) => Text = text;
    }

    // .NET Standard 2.1 has no JSON of its own.
    internal sealed class JsonReader
    {
        private const int MaxDepth = 200;
        private readonly string text;
        private int position;

        private JsonReader(string text) => this.text = text;

        /// <exception cref="FormatException">The text is not JSON.</exception>
        public static Value Read(string text)
        {
            var reader = new JsonReader(text);
            Value value = reader.ReadValue(0);
            reader.SkipSpaces();
            return reader.position == text.Length ? value : throw reader.Malformed();
        }

        private Value ReadValue(int depth)
        {
            if (depth > MaxDepth) throw Malformed();
            if (Take("{"))
            {
                var members = new Dictionary<string, Value>();
                while (HasMore("}", members.Count))
                {
                    Expect("\"");
                    string key = ReadString();
                    Expect(":");
                    members[key] = ReadValue(depth + 1);
                }
                return new Value(members);
            }
            if (Take("["))
            {
                var items = new List<Value>();
                while (HasMore("]", items.Count)) items.Add(ReadValue(depth + 1));
                return new Value(items);
            }
            if (Take("\"")) return new Value(ReadString());
            if (Take("null")) return new Value(null);
            if (Take("true")) return new Value(true);
            if (Take("false")) return new Value(false);
            return new Value(ReadNumber());
        }

        private bool HasMore(string closing, int count)
        {
            if (Take(closing)) return false;
            if (count > 0) Expect(",");
            return true;
        }

        private Number ReadNumber()
        {
            int start = position;
            while (position < text.Length && "0123456789+-.eE".IndexOf(text[position]) >= 0) position++;
            string digits = text.Substring(start, position - start);
            bool isNumber = double.TryParse(digits, NumberStyles.Float, CultureInfo.InvariantCulture, out _);
            return isNumber ? new Number(digits) : throw Malformed();
        }

        // After the opening quote.
        private string ReadString()
        {
            var result = new StringBuilder();
            for (char next = Next(); next != '"'; next = Next()) result.Append(next == '\\' ? ReadEscape() : next);
            return result.ToString();
        }

        private char ReadEscape()
        {
            char kind = Next();
            if (kind == 'u')
                return (char)ushort.Parse(new string(new[] { Next(), Next(), Next(), Next() }), NumberStyles.HexNumber);
            int index = "\"\\/bfnrt".IndexOf(kind);
            return index >= 0 ? "\"\\/\b\f\n\r\t"[index] : throw Malformed();
        }

        private char Next() => position < text.Length ? text[position++] : throw Malformed();

        private void SkipSpaces()
        {
            while (position < text.Length && char.IsWhiteSpace(text[position])) position++;
        }

        private bool Take(string word)
        {
            SkipSpaces();
            if (string.CompareOrdinal(text, position, word, 0, word.Length) != 0) return false;
            position += word.Length;
            return true;
        }

        private void Expect(string word)
        {
            if (!Take(word)) throw Malformed();
        }

        private FormatException Malformed() => new FormatException($"its JSON is malformed at character {position}");
    }
}
