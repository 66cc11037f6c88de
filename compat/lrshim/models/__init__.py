"""A decoder's settings and parameters in a form that belongs to no framework, and the maps to and from that form."""
