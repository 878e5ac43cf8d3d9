"""`dyn verify`: the conformance suite, run over HTTP against a tree that it starts."""
