"""The widget and the magic. They build recipes and draw events, and do no maths.

`State` holds what is to be compressed, and the `RunStore` the runs, which the workbenches of a kernel share.
Each `Job` holds one kind of background work with its own fields and outcome,
and runs a function of tasks.py in the worker process. The panels observe both and keep no copy.
"""
