"""Using experience: collection, policies, algorithms and checkpoints. Builds no env. Private to rollmq."""
