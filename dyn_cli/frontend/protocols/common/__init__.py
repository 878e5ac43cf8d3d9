"""Request parsing and response writing that several APIs share."""
