"""`--model`: reading a front end from the config that a model was published with.

`reader.py` finds and parses the file, and tells which toolkit wrote it. `hugging_face.py` and
`toolkits.py` translate that toolkit's settings into featkit's options, through `section.py`.
"""
