"""The control plane: run state, assignments, reports and policies travel through Redis."""
