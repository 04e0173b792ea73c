"""A job cut into parts, each an archive that is committed whole, and so resumed and shared out."""
