"""The places that hold records by id, behind a cache. `base.py` says what each can do."""
