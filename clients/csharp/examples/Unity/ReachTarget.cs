// A Unity component that learns to move its object to a target. IT HAS NOT BEEN RUN IN UNITY.
// Train it with: rollmq train --external --spaces-from reach_target.json --listen 127.0.0.1:7878
using System.Threading;
using System.Threading.Tasks;
using Rollmq;
using UnityEngine;

public class ReachTarget : MonoBehaviour
{
    public string address = "127.0.0.1:7878";
    public Transform target;

    private Client client;
    private Episode episode;
    private Task<Value> action;
    private int steps;

    private Vector3 Offset => target.position - transform.position;
    private float[] Obs => new[] { Offset.x, Offset.z };

    private void OnEnable()
    {
        client = new Client(address, Timeout.InfiniteTimeSpan, log: Debug.LogWarning);
        Restart();
    }

    private void FixedUpdate()
    {
        if (!action.IsCompleted) return; // the frame goes on, and this object waits for a later one
        float[] move = action.GetAwaiter().GetResult().AsFloats();
        transform.position += new Vector3(move[0], 0, move[1]) * 0.2f;
        episode.AddReward(-Offset.magnitude);
        bool arrived = Offset.magnitude < 0.3f;
        if (arrived || ++steps == 100)
        {
            episode.End(Obs, truncated: !arrived);
            Restart();
        }
        else
        {
            action = episode.GetActionAsync(Obs);
        }
    }

    private void Restart()
    {
        transform.position = target.position + new Vector3(Random.Range(-4f, 4f), 0, Random.Range(-4f, 4f));
        steps = 0;
        episode = client.StartEpisode();
        action = episode.GetActionAsync(Obs);
    }

    private void OnDisable() => client.Dispose();
}
