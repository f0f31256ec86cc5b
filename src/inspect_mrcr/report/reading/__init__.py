"""Reads eval logs, joins them into runs, and groups the runs by eval configuration."""
