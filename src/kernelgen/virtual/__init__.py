"""Tables whose rows live in a store, behind a resident slab that the kernels work on."""
