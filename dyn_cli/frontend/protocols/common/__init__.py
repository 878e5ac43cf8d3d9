"""Request parsing and response building that several APIs share."""
