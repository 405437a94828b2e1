"""Seams for single features of CrewAI. If one does not fit, only the jobs that use its feature are refused."""
