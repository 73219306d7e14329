"""From files to checked rows, and the order in which a run draws them."""
