"""From text to ids, by shortcuts that cannot change them."""
