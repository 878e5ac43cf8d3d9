"""`dyn verify`: starts a server on a backend, and runs a conformance suite against it over HTTP."""
