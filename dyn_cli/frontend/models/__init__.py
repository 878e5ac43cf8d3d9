"""The served models, each with its preprocessor, router and workers."""
