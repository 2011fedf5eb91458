"""Encoders that were trained elsewhere. Each file here reads one source into a network and the frames that it takes."""
