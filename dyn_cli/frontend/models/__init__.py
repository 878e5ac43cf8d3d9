"""The served models, each with its preprocessor, its router and its worker clients."""
