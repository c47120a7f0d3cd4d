"""`streamdq demo`: the real worker on embedded services, with generated traffic and a live view."""
