"""Turns files, datasets and Python objects into samples.

`sources` gives rows, `documents` recognises what each row holds, `encoder` tokenizes that, and `sampling` cuts the
tokens into samples. `task_rows` and `task_encoders` do the same for models that take more than running text, and
`media` decodes their images and sound. `prepare` is the entry point.
"""
