"""The screen on which a person labels rows, in `review` and in the dashboard."""
