"""Every use of a private torch name. `tests/torch_compat` fails if one of them moves or changes."""
