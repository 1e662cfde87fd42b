"""The messages that rollmq's processes, and external simulators, send to each other."""
