"""The export formats, and what they share."""
