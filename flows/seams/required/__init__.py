"""Seams that every job rests on. If one does not fit the installed CrewAI, nothing starts."""
