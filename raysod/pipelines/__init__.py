"""The jobs, one a module, and what they share. The only package that imports Ray."""
