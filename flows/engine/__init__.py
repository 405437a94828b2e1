"""One attempt at a job: recording its calls, and replaying those that the journal holds.

Each package imports only those after it: calls, recovery, contact and memory, matching, scopes, journal. The seams
connect `calls` to CrewAI.
"""
