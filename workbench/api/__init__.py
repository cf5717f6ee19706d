"""The public calls, and the result and record of a run."""
