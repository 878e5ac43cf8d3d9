"""Messages between dyn's processes, framed on a socket."""
