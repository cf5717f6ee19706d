"""File formats. `interface` says what a format is, `dense` lists those that are read, and `forms` those written."""
