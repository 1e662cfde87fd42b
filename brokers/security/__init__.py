"""Keys, credentials and the rules for listening on a network."""
