"""From lists, folders and tables to utterances. An input format is one generator of them."""
