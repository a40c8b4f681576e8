"""Files of lines: plain text and JSON Lines."""
