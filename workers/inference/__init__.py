"""Running a policy and sampling actions from its output."""
