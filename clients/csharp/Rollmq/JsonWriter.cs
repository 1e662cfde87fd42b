#nullable enable
using System;
using System.Collections;
using System.Globalization;
using System.Text;

namespace Rollmq.Internal
{
    // It uses no reflection, so it also suits ahead-of-time compilers such as Unity's IL2CPP.
    internal sealed class JsonWriter
    {
        private const int MaxDepth = 200;
        private static readonly CultureInfo Invariant = CultureInfo.InvariantCulture;
        private readonly StringBuilder json = new StringBuilder();
        private string field = "A value"; // for messages

        public static string Write(object? value)
        {
            var writer = new JsonWriter();
            writer.Add(value, 0);
            return writer.json.ToString();
        }

        // Leaves out the fields that are null.
        public static string WriteObject(params (string Name, object? Value)[] fields)
        {
            var writer = new JsonWriter();
            writer.json.Append('{');
            foreach (var (name, value) in fields)
            {
                if (value == null) continue;
                writer.AddKey(writer.field = name);
                writer.Add(value, 0);
                writer.json.Append(',');
            }
            writer.Close('}');
            return writer.json.ToString();
        }

        private void Add(object? value, int depth)
        {
            if (depth > MaxDepth) throw new UsageException($"{field} is nested too deeply, or holds itself.");
            switch (value)
            {
                case null: json.Append("null"); break;
                case Value parsed: Add(parsed.Content, depth); break;
                case Number number: json.Append(number.Text); break;
                case bool truth: json.Append(truth ? "true" : "false"); break;
                case string text: AddString(text); break;
                case float number: AddReal(number, number.ToString("G9", Invariant)); break;
                case double number: AddReal(number, number.ToString("G17", Invariant)); break;
                case Enum label: json.Append(label.ToString("D")); break;
                case sbyte or byte or short or ushort or int or uint or long or ulong or decimal:
                    json.Append(Convert.ToString(value, Invariant));
                    break;
                case Array array when array.GetType().GetElementType() == typeof(byte): AddBytes(array); break;
                case Array array: AddAxis(array, 0, array.GetEnumerator(), depth); break;
                case IDictionary members: AddMembers(members, depth); break;
                case IEnumerable items: AddItems(items, depth); break;
                default:
                    throw new UsageException(
                        $"{field} holds a {value.GetType().Name}. Give numbers, strings, lists or dictionaries.");
            }
        }

        private void AddReal(double number, string text)
        {
            if (!double.IsFinite(number)) throw new UsageException($"{field} must be finite, but it holds {text}.");
            json.Append(text);
        }

        private void AddBytes(Array array)
        {
            var bytes = new byte[array.Length];
            Buffer.BlockCopy(array, 0, bytes, 0, bytes.Length);
            json.Append('"').Append(Convert.ToBase64String(bytes)).Append('"');
        }

        // An array's enumerator runs through all its axes, with the last changing fastest.
        private void AddAxis(Array array, int axis, IEnumerator entries, int depth)
        {
            json.Append('[');
            for (int index = 0; index < array.GetLength(axis); index++)
            {
                if (axis + 1 < array.Rank) AddAxis(array, axis + 1, entries, depth);
                else if (entries.MoveNext()) Add(entries.Current, depth + 1);
                json.Append(',');
            }
            Close(']');
        }

        private void AddItems(IEnumerable items, int depth)
        {
            json.Append('[');
            foreach (object? item in items)
            {
                Add(item, depth + 1);
                json.Append(',');
            }
            Close(']');
        }

        private void AddMembers(IDictionary members, int depth)
        {
            json.Append('{');
            foreach (DictionaryEntry member in members)
            {
                AddKey(Convert.ToString(member.Key, Invariant) ?? "");
                Add(member.Value, depth + 1);
                json.Append(',');
            }
            Close('}');
        }

        private void AddKey(string key)
        {
            AddString(key);
            json.Append(':');
        }

        private void Close(char bracket)
        {
            if (json[json.Length - 1] == ',') json.Length--;
            json.Append(bracket);
        }

        // All that it writes is ASCII, so the length of a text is also its size in bytes.
        private void AddString(string text)
        {
            json.Append('"');
            for (int index = 0; index < text.Length; index++)
            {
                char next = text[index];
                int pair = char.IsLowSurrogate(next) ? Math.Max(index - 1, 0) : index;
                if (char.IsSurrogate(next) && !char.IsSurrogatePair(text, pair))
                    throw new UsageException($"{field} holds a text with half of a surrogate pair.");
                if (next < ' ' || next > '~' || next == '"' || next == '\\')
                    json.Append("\\u").Append(((int)next).ToString("x4"));
                else json.Append(next);
            }
            json.Append('"');
        }
    }
}
