"""The text, CSV and JSON of reports and comparisons."""
