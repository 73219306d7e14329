"""Task sets, chat rendering and rewards."""
