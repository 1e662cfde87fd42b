// The few names of Unity that the example component uses, so that it compiles and its calls of the client can run.
namespace UnityEngine
{
    public struct Vector3
    {
        public float x, y, z;
        public Vector3(float x, float y, float z) => (this.x, this.y, this.z) = (x, y, z);
        public float magnitude => (float)System.Math.Sqrt(x * x + y * y + z * z);
        public static Vector3 operator +(Vector3 a, Vector3 b) => new Vector3(a.x + b.x, a.y + b.y, a.z + b.z);
        public static Vector3 operator -(Vector3 a, Vector3 b) => a + b * -1;
        public static Vector3 operator *(Vector3 a, float b) => new Vector3(a.x * b, a.y * b, a.z * b);
    }

    public class Transform
    {
        public Vector3 position;
    }

    public class MonoBehaviour
    {
        public Transform transform = new Transform();
    }

    public static class Debug
    {
        public static void LogWarning(object message) => System.Console.Error.WriteLine(message);
    }

    public static class Random
    {
        private static readonly System.Random Source = new System.Random(0);
        public static float Range(float low, float high) => low + (float)Source.NextDouble() * (high - low);
    }
}
