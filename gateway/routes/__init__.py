"""What each path of the two listeners does."""
