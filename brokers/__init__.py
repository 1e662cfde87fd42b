"""How it travels: the ZeroMQ broker and its two ends, and the Redis control plane. Private to rollmq."""
