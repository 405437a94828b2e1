"""Sending the webhooks that the store has queued."""
