// Plays one scenario for tests/platforms/test_csharp_client.py, and prints what it saw. Usage: Driver SCENARIO ADDRESS
using System;
using System.Collections.Generic;
using System.Globalization;
using System.Linq;
using System.Reflection;
using System.Threading;
using System.Threading.Tasks;
using Rollmq;

public static class Driver
{
    public static async Task<int> Main(string[] args)
    {
        // As on a German machine, where a half is written 0,5.
        var culture = (CultureInfo)CultureInfo.InvariantCulture.Clone();
        (culture.NumberFormat.NumberDecimalSeparator, culture.NumberFormat.NumberGroupSeparator) = (",", ".");
        CultureInfo.DefaultThreadCurrentCulture = CultureInfo.CurrentCulture = culture;
        if (args[0] == "cartpole") return await CartPole.Main(new[] { args[1] });
        if (args[0] == "unity") return PlayFrames(args[1]);
        if (args[0] == "connect") return await Connect(args.Skip(1));
        var client = new Client(args[1], log: message => Console.WriteLine($"log: {message}"));
        await (args[0] switch
        {
            "agents" => Agents(client),
            "values" => Values(client),
            "refusals" => Refusals(client),
            "count" => Count(client),
            _ => Unconnected(client),
        });
        if (args[0] != "unconnected") Console.WriteLine($"closed: {await client.CloseAsync(TimeSpan.FromSeconds(60))}");
        return 0;
    }

    private static async Task Try(Func<Task> call)
    {
        try
        {
            await call();
            Console.WriteLine("ok");
        }
        catch (RollmqException error)
        {
            Console.WriteLine($"{error.GetType().Name}: {error.Message}");
        }
    }

    // Each argument is "ADDRESS TOKEN SECONDS".
    private static async Task<int> Connect(IEnumerable<string> attempts)
    {
        foreach (string[] words in attempts.Select(attempt => attempt.Split(' ')))
            await Try(async () =>
            {
                var timeout = TimeSpan.FromSeconds(int.Parse(words[2]));
                using var client = new Client(words[0], timeout, words[1], log: _ => { });
                await client.StartEpisode(training: false).GetActionAsync(new[] { 0, 0 });
            });
        return 0;
    }

    private static async Task Agents(Client client)
    {
        Console.WriteLine((await client.GetSpacesAsync())["policies"]["default"]["action"]["n"]);
        Episode unscored = client.StartEpisode(training: false);
        _ = unscored.GetActionAsync(new[] { 9, 9 }, "a");
        unscored.End(); // before its action has come
        Episode episode = client.StartEpisode();
        Value task = await episode.GetTaskAsync();
        Console.WriteLine($"{task["goal"].AsLong()} {task["name"].AsString() == "\"é\U0001F600\\\n"}");
        var obs = new Dictionary<string, float[]> { ["b"] = new[] { 0f, 0 }, ["é"] = new[] { 1f, 0 } };
        var masks = new Dictionary<string, bool[]> { ["b"] = new[] { true, false, false } };
        masks["é"] = new[] { false, false, true };
        Dictionary<string, Value> actions = await episode.GetActionsAsync(obs, masks);
        Console.WriteLine($"{actions["b"].AsInt()} {actions["é"].AsInt()}");
        for (int count = 0; count < 5000; count++) episode.AddReward(0.5, "é"); // more than one request may hold
        episode.LogAction(new[] { 2, 0 }, 1, "c", logp: -0.25);
        episode.EndAgent("é", new[] { 7, 7 }, truncated: true);
        episode.End();
        Episode last = client.StartEpisode();
        await client.FlushAsync();
        Console.WriteLine($"stale: {last.IsStale}");
        while (!last.IsStale) await Task.WhenAll(client.FlushAsync(), Task.Delay(20));
    }

    private static async Task Values(Client client)
    {
        var grid = new[,] { { 0.1f, -1e-30f, 3e38f }, { 4, 5, 6 } };
        var obs = new Dictionary<string, object>
        {
            ["grid"] = grid,
            ["image"] = new byte[,] { { 0, 1 }, { 2, 255 } },
            ["pair"] = new object[] { DayOfWeek.Tuesday, new List<bool> { true, false } },
            ["text"] = "\"é\\\n",
        };
        Episode episode = client.StartEpisode();
        Task<Value> first = episode.GetActionAsync(obs);
        grid[1, 0] = 40; // which must not reach the first call
        Task<Value> second = episode.GetActionAsync(obs);
        episode.End();
        Value action = await first;
        IEnumerable<int> bits = action["push"].AsFloats().Select(BitConverter.SingleToInt32Bits);
        Console.WriteLine(string.Join(" ", bits.Concat(action["keys"].AsInts())));
        await second;
    }

    private static async Task Refusals(Client client)
    {
        Episode episode = client.StartEpisode();
        var circle = new List<object>();
        circle.Add(circle);
        object[] bad =
        {
            new[] { 1, 2, 3 }, new float[2_000_000], new[] { 0, float.NaN },
            new UnityEngine.Vector3(), circle, "\ud800", null,
        };
        foreach (object obs in bad) await Try(() => episode.GetActionAsync(obs));
        await Try(async () => (await episode.GetActionAsync(new[] { 5, 5 })).AsString());
        await Try(() => Task.Run(() => episode.AddReward(double.PositiveInfinity)));
        episode.LogAction(new[] { 6, 6 }, 17);
        client.StartEpisode().End(new[] { 7 });
        await client.FlushAsync();
        episode.End();
        await Try(() => episode.GetActionAsync(new[] { 0, 0 }));
    }

    // Four episodes at a time, until a line comes. Each observation numbers its step, and the reward is the action.
    private static async Task Count(Client client)
    {
        Task stop = Task.Run(Console.ReadLine);
        async Task<string> Play(int player)
        {
            var actions = new List<int>();
            while (!stop.IsCompleted)
            {
                Episode episode = client.StartEpisode();
                for (int step = 0; step < 5; step++)
                {
                    actions.Add((await episode.GetActionAsync(new[] { player, actions.Count })).AsInt());
                    episode.AddReward(actions[actions.Count - 1]);
                }
                episode.End(new[] { player, actions.Count });
            }
            return string.Concat(actions);
        }
        Console.WriteLine(string.Join(" ", await Task.WhenAll(Enumerable.Range(0, 4).Select(Play))));
    }

    // No gateway answers, so a call that waited for one would not return.
    private static async Task Unconnected(Client client)
    {
        Episode episode = client.StartEpisode();
        Task<Value> action = episode.GetActionAsync(new[] { 0, 0 });
        episode.AddReward(1);
        Console.WriteLine($"{action.IsCompleted} {client.IsConnected} {episode.IsStale} {client.Version}");
        await Try(() => Task.Run(() => episode.LogAction(new byte[50 << 20 | 1 << 19], 0)));
        Console.WriteLine($"closed: {await client.CloseAsync(TimeSpan.FromMilliseconds(100))}");
        await Try(() => action);
    }

    private static int PlayFrames(string address)
    {
        var component = new ReachTarget { address = address, target = new UnityEngine.Transform() };
        const BindingFlags Private = BindingFlags.NonPublic | BindingFlags.Instance;
        void Send(string message) => typeof(ReachTarget).GetMethod(message, Private).Invoke(component, null);
        Send("OnEnable");
        for (Task stop = Task.Run(Console.ReadLine); !stop.IsCompleted; Thread.Sleep(1)) Send("FixedUpdate");
        Send("OnDisable");
        return 0;
    }
}
