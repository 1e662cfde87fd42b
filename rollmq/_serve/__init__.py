"""`rollmq serve`: a trained policy behind an HTTP API."""
