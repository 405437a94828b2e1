"""Crews and Flows in every shape that the guarantees cover, each with what an uninterrupted run of it gives."""
