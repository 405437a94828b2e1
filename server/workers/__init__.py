"""The worker processes of one machine, and the queue that feeds them."""
