"""`usable_at`: the search for the usable context length."""
