"""One short function for each command. The command line is a thin shell around them."""
