"""The programs that read a checkpoint: how to spell its config for them, and whether each will read it rightly."""
