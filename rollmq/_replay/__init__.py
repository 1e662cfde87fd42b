"""`rollmq replay`, which repeats a crash or a recorded episode in the foreground."""
