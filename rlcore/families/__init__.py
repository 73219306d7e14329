"""Model families and the slice map."""
