"""The pack: its stored format, and the API that applies it to a model."""
