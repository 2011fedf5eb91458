"""A trained agent: its policy, its folder, and playing it."""
