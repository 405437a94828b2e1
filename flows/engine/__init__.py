"""Recording a run, and replaying it against its journal. The seams connect this to CrewAI."""
