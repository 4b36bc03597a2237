"""Edits that run only when named. Most stand for a transform of the Graph Transform Tool."""
