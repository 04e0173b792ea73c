from featkit._frontend.recorded import as_recorded as as_recorded  # MOVED
