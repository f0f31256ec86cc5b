"""Classification of a sample as a gradable reply, a context overflow or an error."""
