"""What generated bindings call: checks, loading, launching and fault reports."""
