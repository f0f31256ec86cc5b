"""Agents that read the conversation from a file, and compaction."""
