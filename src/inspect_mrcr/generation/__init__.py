"""Generating seeded conversations from pools of passages."""
