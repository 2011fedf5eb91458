"""Updates with hand-derived gradients. The tests compare them with Stable-Baselines3's own."""
