"""Seams that only remove waste. With or without them, a crew does the same."""
