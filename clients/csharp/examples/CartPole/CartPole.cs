// Eight cart-poles that run their own loops until the run ends. Usage: dotnet CartPole.dll [ADDRESS]
using System;
using System.Linq;
using System.Threading.Tasks;
using Rollmq;

// Barto, Sutton and Anderson's task, in SI units, with the constants of Gymnasium's CartPole-v1.
public class CartPole
{
    private double place, speed, angle, spin;

    private CartPole(Random random)
    {
        double Nudge() => (random.NextDouble() - 0.5) / 10;
        (place, speed, angle, spin) = (Nudge(), Nudge(), Nudge(), Nudge());
    }

    private double[] Obs => new[] { place, speed, angle, spin };
    private bool HasFallen => Math.Abs(place) > 2.4 || Math.Abs(angle) > 12 * Math.PI / 180;

    private void Push(double force)
    {
        const double Gravity = 9.8, Pole = 0.1, Both = 1.1, Arm = 0.5, Tick = 0.02;
        double sin = Math.Sin(angle), cos = Math.Cos(angle), free = (force + Pole * Arm * spin * spin * sin) / Both;
        double turning = (Gravity * sin - cos * free) / (Arm * (4.0 / 3 - Pole * cos * cos / Both));
        place += Tick * speed;
        speed += Tick * (free - Pole * Arm * turning * cos / Both);
        angle += Tick * spin;
        spin += Tick * turning;
    }

    private static async Task Play(Client client, Random random)
    {
        while (true)
        {
            Episode episode = client.StartEpisode();
            var cart = new CartPole(random);
            for (int step = 0; step < 500 && !cart.HasFallen; step++)
            {
                Value action = await episode.GetActionAsync(cart.Obs);
                cart.Push(action.AsInt() == 1 ? 10 : -10);
                episode.AddReward(1);
            }
            episode.End(cart.Obs, truncated: !cart.HasFallen);
        }
    }

    public static async Task<int> Main(string[] args)
    {
        try
        {
            using var client = new Client(args.Length > 0 ? args[0] : "127.0.0.1:7878", name: "cart-poles");
            await await Task.WhenAny(Enumerable.Range(0, 8).Select(seed => Play(client, new Random(seed))));
        }
        catch (UsageException error)
        {
            Console.Error.WriteLine(error.Message);
        }
        catch (RollmqException)
        {
            // The client has logged why it ended.
        }
        return 1;
    }
}
