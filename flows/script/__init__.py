"""`durable`: one crew or Flow, kicked off from a script as in plain CrewAI."""
