"""`geometry`: how context turns and stretches truth vectors."""
