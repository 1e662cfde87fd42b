"""The data plane: rows travel from workers through a ZeroMQ proxy to the learner."""
