"""Multi-head latent attention: the keys and values of all heads come from one small vector for each token."""
