"""What every kind of embedding table shares: its description, layout, storage and forward pass."""
