"""Transport: the ZeroMQ data plane, the Redis control plane, and the keys that protect them."""
