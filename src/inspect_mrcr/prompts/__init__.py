"""The dialects (each publisher's prompt format), their parser, and conversion to messages."""
