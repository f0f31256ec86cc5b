"""Downloads, reads, indexes and caches OpenAI's and Google's data, and selects samples from it."""
