"""Where bytes come from and go to: files, offsets, pipes, and output that is all or nothing."""
