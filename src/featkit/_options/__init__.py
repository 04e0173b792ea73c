"""How an option is declared, and how a config file sets it."""
