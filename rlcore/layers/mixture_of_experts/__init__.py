"""A mixture of experts: a router sends each token to a few of many gated MLPs."""
