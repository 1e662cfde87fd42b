"""What travels: spaces, fragments, control messages, batches and errors. No I/O. Private to rollmq."""
