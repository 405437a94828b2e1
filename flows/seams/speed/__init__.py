"""Seams that only remove waste. A job does the same without them, so one that does not fit turns itself off."""
