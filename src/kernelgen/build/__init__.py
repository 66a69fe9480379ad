"""From rendered sources to verified libraries. Nothing here needs torch."""
