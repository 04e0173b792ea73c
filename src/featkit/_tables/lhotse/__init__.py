"""lhotse's stored features as a table, which is read without importing lhotse.

catalog.py        the table: a manifest of cuts or of features, Shar, or a live `CutSet`
cut_features.py   which rows a cut has, and how padded and mixed cuts are made of others
storage.py        from a `storage_type`, a `storage_path` and a `storage_key` to a matrix
lilcom_array.py   lhotse's compression
"""
