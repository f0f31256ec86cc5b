"""Scoring of replies that were generated elsewhere and saved to a file."""
