"""The one job loop, what it reads through and writes through, and its account."""
