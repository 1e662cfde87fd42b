"""Using experience: collection, policies, algorithms, the training loop and storage. It never builds an env."""
