"""Code that several step methods share."""
