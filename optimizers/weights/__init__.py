"""Lossy ways to store weights in less space. Each runs only when named."""
