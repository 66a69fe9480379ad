"""What to generate: specs, the expression tracer and the renderer. Nothing here imports torch."""
