"""What has happened to a run, and the state that it is in, as its folder keeps them."""
