"""Replay of concurrent calls: in the order in which they ended, and whatever the speed of the machine."""
