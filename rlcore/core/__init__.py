"""Records, protocols and errors that both sides share."""
