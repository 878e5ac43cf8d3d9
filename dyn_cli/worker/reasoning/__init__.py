"""What the worker does about reasoning besides parsing it: limiting it and counting it."""
