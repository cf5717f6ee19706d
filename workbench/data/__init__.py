"""Turns files, datasets and Python objects into samples of tokens.

`sources` gives rows, `documents` recognises what each row holds, `encoder` tokenizes that, and `sampling` cuts the
tokens into samples. `prepare` is the entry point.
"""
