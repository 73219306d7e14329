"""Moving weights: the loader, the saver and the sharding manager."""
