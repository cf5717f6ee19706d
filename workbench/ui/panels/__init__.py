"""The sections of the widget. Each is a function that returns a box, which observes the state and its jobs."""
