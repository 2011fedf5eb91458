"""The algorithms, behind one interface."""
