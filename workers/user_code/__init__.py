"""The code that users bring: importing it, fingerprinting it, and finding the state that its envs share."""
