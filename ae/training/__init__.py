"""Training and refreshing the autoencoder."""
