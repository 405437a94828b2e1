"""What every other part of `receipts` builds on: its errors, and logic that is both sync and async."""
